"""Time and memory until a large table can train: python -m benchmarks.large_table [NAME...]"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow.csv import write_csv

TABLES = {
    "long": lambda rng: rng.integers(100_000, 1_000_000, (50, 1_000_000), np.int32),
    "wide": lambda rng: rng.normal(size=(20_000, 200)).round(4),
    "wide-counts": lambda rng: rng.poisson(100, (20_000, 200)),
    "wide-categories": lambda rng: rng.choice(["AA", "AG", "GG"], (20_000, 200)),
}
"""Each makes the columns of a table."""

_LOAD = (
    "import resource, sys; from floa_app.assembly.experiment import assemble;"
    "from floa_app.settings.model import validate; assemble(validate({'dataset': sys.argv[1]}));"
    "print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)"
)


def measure(name: str) -> str:
    values = TABLES[name](np.random.default_rng(0))
    columns = {f"c{k}": own for k, own in enumerate(values)}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "large.csv")
        write_csv(pa.table(columns | {"label": (values[0] > values[1]).astype(int)}), path)
        started = time.monotonic()
        peak = int(subprocess.check_output([sys.executable, "-c", _LOAD, path]))
        seconds, size = time.monotonic() - started, path.stat().st_size
    return (
        f"{name}, {values.shape[1]:,} rows of {len(values):,} columns, {size / 1e6:.0f} MB: "
        f"{seconds:.0f} s with the imports, and {peak / 1e9:.2f} GB at most"
    )


if __name__ == "__main__":
    for table in sys.argv[1:] or TABLES:
        print(measure(table), flush=True)
