"""On a GPU: check every path against the CPU, and run the paper's table, a slice at a time.

    python -m benchmarks.gpu data-dir=CIFAR10

Repeat the command until it exits with 0. Exit status 3 says that work remains, and 1 that a check
failed. It needs neither Flower nor Ray, nor an installation: see benchmarks/requirements-gpu.txt.

Each KEY=VALUE changes a setting of the table, and `cell=none/pooled,noise/pooled` picks cells.
The folder's progress.json is small, and with it another machine skips all that is finished.
"""

import argparse
import sys
import time
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from benchmarks.slices import Slice
from floa_app.support.errors import InputError
from floa_app.training.placement import accelerator

PARTS = {"check": "gpu_checks", "table": "gpu_table", "time": "gpu_timings"}
FAILED, BAD_INPUT, UNFINISHED = 1, 2, 3


def main(arguments: Sequence[str]) -> int:
    """Work for one slice, and return the exit status."""
    started, given = time.monotonic(), _parser().parse_intermixed_args(arguments)
    try:
        device = accelerator(given.accelerator)
        now = Slice(given.folder, started + 60 * given.minutes, device, given.settings)
        print(now.machine, flush=True)
        for part in given.only or ["check", "table"]:
            if not import_module(f"benchmarks.{PARTS[part]}").advance(now):
                return FAILED
            if now.was_cut_short:
                print("Work remains: run the same command again.")
                return UNFINISHED
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        return BAD_INPUT
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument(
        "--only", choices=PARTS, action="append", help="by default, check and then table"
    )
    parser.add_argument("--folder", type=Path, default=Path("runs/gpu"))
    parser.add_argument(
        "--minutes", type=float, default=8, help="after so many, it saves its work and stops"
    )
    parser.add_argument(
        "--accelerator", choices=["cuda", "cpu"], default="cuda", help="cpu is for a rehearsal"
    )
    return parser


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
