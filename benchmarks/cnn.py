"""The CNN in plain PyTorch, against hand-written kernels and against `torch.compile`.

    python -m benchmarks.cnn run SETTINGS.toml KEY=VALUE ...
    python -m benchmarks.cnn compile

`run` needs a clone with its history. The two runs have a process each, and play a round by turns,
so that a change in the machine's speed meets both. Times are CPU seconds on one thread.
"""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from benchmarks.convolutions import PROJECT, unpack
from benchmarks.timing import compare
from floa_app.models import cnn
from floa_app.training.allocator import keep_freed_memory
from floa_app.training.fast.cnn import cnn_outputs

WITH_KERNELS = "552a332"
"""A commit in which convolution, pooling, GroupNorm and ReLU are one kernel, compiled by Numba."""

TIMED_ROUNDS = 10

# For each line it plays a round, and answers with its CPU seconds so far and the run's length.
PLAYER = """
import sys, time
from functools import partial
input()
from floa_app.runs.display import Display
from floa_app.settings.reading import read_arguments
from floa_app.simulation.starting import engine_of, prepare

run = prepare(read_arguments(sys.argv[1:]), Display())
for _ in run.stepwise(partial(engine_of, run)):
    print(time.process_time(), run.settings.run.num_server_rounds, flush=True)
    if not sys.stdin.readline():
        break
"""


def compare_runs(settings: Sequence[str]) -> None:
    """Time ten rounds after the first, and scale them to the whole run.

    Both runs are charged the plain one's start and first round. So the kernels pay nothing for
    being compiled and loaded, nor for filling the cache of images.
    """
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        trees = {"kernels": unpack(WITH_KERNELS, scratch), "plain": PROJECT}
        players = {
            name: stack.enter_context(_player(tree, [*settings, f"output-dir={scratch / name}"]))
            for name, tree in trees.items()
        }
        turns = [{n: _turn(own) for n, own in players.items()} for _ in range(1 + TIMED_ROUNDS)]
    whole, (start, rounds) = {}, turns[0]["plain"]
    for name in trees:
        later = [after[name][0] - before[name][0] for before, after in pairwise(turns)]
        mean = statistics.fmean(later)
        whole[name] = start + (rounds - 1) * mean
        print(f"{name}:", *(f"{own:.2f}" for own in later), f"s; mean {mean:.2f}")
    work = f"{rounds:.0f} rounds after a start of {start:.0f} s, with the kernels"
    compare(work, whole["kernels"], "plain", whole["plain"])


def _player(tree: Path, settings: Sequence[str]) -> "subprocess.Popen[str]":
    return subprocess.Popen(
        [sys.executable, "-P", "-c", PLAYER, *settings],
        env=os.environ | {"PYTHONPATH": str(tree), "OMP_NUM_THREADS": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def _turn(player: "subprocess.Popen[str]") -> list[float]:
    """Let it play a round, and return its answer."""
    assert player.stdin and player.stdout
    print(file=player.stdin, flush=True)
    if not (answer := player.stdout.readline()):
        sys.exit("the run ended early")
    return list(map(float, answer.split()))


def compare_compiled() -> None:
    """One gradient of a batch of 50 images, by turns, with an empty cache of compiled code."""
    keep_freed_memory()
    torch.set_num_threads(1)
    module, images = cnn((3, 32, 32), 10), torch.randn(50, 3, 32, 32)
    tensors, targets = dict(module.named_parameters()), torch.arange(50) % 10

    def step(forward: Callable[[Tensor], Tensor]) -> float:
        started = _cpu_seconds()
        torch.autograd.grad(cross_entropy(forward(images), targets), list(tensors.values()))
        return _cpu_seconds() - started

    plain = partial(cnn_outputs, module, tensors)
    with tempfile.TemporaryDirectory() as os.environ["TORCHINDUCTOR_CACHE_DIR"]:
        compiled = torch.compile(plain, fullgraph=True, options={"compile_threads": 1})
        print(f"compiling: {step(compiled):.0f} s")
        turns = [[step(own) for own in (plain, module, compiled)] for _ in range(50)]
    ours, of_module, of_compiled = map(statistics.median, zip(*turns, strict=True))
    compare("a step", ours, "the module's", of_module)
    compare("a step", ours, "compiled", of_compiled)


def _cpu_seconds() -> float:
    """Of this process, and of the compilers that it has run."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["run", *settings]:
            compare_runs(settings)
        case ["compile"]:
            compare_compiled()
        case _:
            sys.exit(__doc__)
