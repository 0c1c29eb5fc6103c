"""Whether the cone audit is fair to real sites, and finds a site whose file is wrong.

    python -m benchmarks.fairness honest SPLIT...
    python -m benchmarks.fairness inverted SPLIT...

A SPLIT is a folder as for `benchmarks.site_gains`, named by its seed. `honest` compares the audit
with averaging by size when nobody attacks. `inverted` swaps the two labels in each site's rows in
turn, and compares the model with that of a run without the site, on the other sites' test rows.
Each run's figures are a line of JSON.
"""

import argparse
import json
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd
from sklearn.metrics import roc_auc_score

from benchmarks.site_gains import quality, run_on


def honest(train: Path, test: pd.DataFrame, seed: int) -> Iterator[dict[str, Any]]:
    """`least-weight` is the lowest ratio of a site's weight to that which averaging gives it."""
    ours, mean = (
        run_on(train, seed=seed, adapt=False, **own) for own in ({}, {"strategy": "fedavg"})
    )
    yield {
        "ours": quality(ours, test),
        "averaging": quality(mean, test),
        "least-weight": (ours.devices.weight / mean.devices.weight).min(),
        **{key: ours.summary[key] for key in ("false-alarm-rate", "honest-suspected")},
    }


def inverted(train: Path, test: pd.DataFrame, seed: int) -> Iterator[dict[str, Any]]:
    """Tables with more than two values of the label are passed over."""
    rows = pd.read_csv(train)
    if len(labels := rows.label.value_counts().index) != 2:
        return
    for site in sorted(rows.site.unique()):
        is_bad, others = rows.site == site, test[test.site != site]
        wrong = rows.label.mask(
            is_bad, rows.label.map(dict(zip(labels, labels[::-1], strict=True)))
        )
        ours, without = (
            _run_on_rows(own, others, seed) for own in (rows.assign(label=wrong), rows[~is_bad])
        )
        scores = (own.predict(others, probabilities=True)[labels[1]] for own in (ours, without))
        aurocs = [float(roc_auc_score(others.label == labels[1], own)) for own in scores]
        suspects = ours.devices[ours.devices.finding == "suspect"]
        found = {"site": site, "ours": aurocs[0], "without": aurocs[1]}
        yield found | {"suspects": dict(zip(suspects["name"], suspects.why, strict=True))}


def _run_on_rows(train: pd.DataFrame, test: pd.DataFrame, seed: int) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        train.to_csv(path := Path(folder, "table_tr.csv"), index=False)
        test.to_csv(Path(folder, "table_te.csv"), index=False)
        return run_on(path, seed=seed, adapt=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["honest", "inverted"])
    parser.add_argument("splits", nargs="+", type=Path)
    parser.add_argument("--tables", default="*", help="a pattern of their names")
    given = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    measure = honest if given.what == "honest" else inverted
    for split in given.splits:
        for train in sorted(split.glob(f"{given.tables}_tr.csv")):
            test = pd.read_csv(train.with_name(train.name.replace("_tr", "_te")))
            place = {"table": train.stem.removesuffix("_tr"), "split": split.name}
            for row in measure(train, test, int(split.name)):
                print(json.dumps(place | row), flush=True)


if __name__ == "__main__":
    main()
