"""A round of devices with ResNet-18, against the first release.

    python -m benchmarks.convolutions

It needs a clone with its history. Each side runs in a process of its own, by turns.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.timing import compare

RELEASE = "7dd89ba"
PROJECT = Path(__file__).parent.parent
TURNS = 3

# Five steps of 50 on each device. It may use only what both versions have.
ROUND = """
import sys
from dataclasses import replace
import torch
from benchmarks.handmade import make_experiment, random_images
from benchmarks.timing import seconds
from floa_app.data.split import SplitPlan
from floa_app.training.batches import Job
from floa_app.training.state import MemoryStore

try:
    from floa_app.training.allocator import keep_freed_memory
except ImportError:
    from floa_app.training.memory import keep_freed_memory

keep_freed_memory()
experiment = make_experiment(random_images(1200, 32), "resnet18", SplitPlan(4))
jobs = [Job(rows, 0) for rows in experiment.split.devices]
learner, start = experiment.learner, experiment.initial_model
if sys.argv[1] != "float32":
    learner.recipe = replace(learner.recipe, precision=getattr(torch, sys.argv[1]))
print(seconds(lambda: learner.train(start, 1, jobs, MemoryStore()), repeats=2))
"""


def unpack(commit: str, folder: Path) -> Path:
    """Put the project's files, as they were at that commit, into `folder`."""
    archive = subprocess.check_output(["git", "archive", commit], cwd=PROJECT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


def round_seconds(tree: Path, threads: int, precision: str = "float32") -> float:
    environment = os.environ | {"OMP_NUM_THREADS": str(threads), "PYTHONPATH": str(tree)}
    command = [sys.executable, "-c", ROUND, precision]
    return float(subprocess.check_output(command, cwd=tree, env=environment))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        trees = PROJECT, unpack(RELEASE, Path(scratch))
        for threads in (1, 2):
            turns = [[round_seconds(tree, threads) for tree in trees] for _ in range(TURNS)]
            ours, theirs = map(statistics.median, zip(*turns, strict=True))
            compare(f"4 devices, {threads} threads", ours, "release", theirs)
        compare("bfloat16, 2 threads", round_seconds(PROJECT, 2, "bfloat16"), "float32", ours)
