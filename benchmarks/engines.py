"""Whole runs: the local engine against peers, Flower against a quickstart-style app, and costs.

python -m benchmarks.engines local flower cone --data-dir FASHION_MNIST
python -m benchmarks.engines memory --data-dir CIFAR10
"""

import argparse
import os
import statistics
import subprocess
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil

from benchmarks.handmade import play
from benchmarks.peers import on_byzfl, on_pfl
from benchmarks.reference import YARDSTICK, Config
from benchmarks.timing import compare, seconds
from floa_app.assembly.experiment import assemble
from floa_app.parties.experiment import Experiment
from floa_app.runs.display import Display
from floa_app.settings.model import validate
from floa_app.simulation.launcher import private_superlink
from floa_app.simulation.local_engine import InProcess
from floa_app.simulation.starting import prepare, run_locally
from floa_app.support.processes import search_path

PLAIN: Config = YARDSTICK | {"strategy": "fedavg", "attack": "none"}


def local(data: Config, scratch: Path) -> None:
    """100 rounds with an evaluation after each, once each side has its data in memory.

    The sides take three turns, since a shared machine's speed drifts.
    """
    peers = {"ByzFL": on_byzfl, "pfl-research": on_pfl}
    ours, theirs, reached = [], {name: list[float]() for name in peers}, {}
    for turn in range(3):
        run = prepare(validate(PLAIN | data | {"output-dir": f"{scratch}/{turn}"}), Display())
        ours.append(seconds(partial(run_locally, run), 1, 0))
        for name, peer in peers.items():
            ready, started = peer(run.experiment), time.perf_counter()
            reached[name] = ready()
            theirs[name].append(time.perf_counter() - started)
    for name, spent in theirs.items():
        other = f"{name}, to {reached[name]:.1%}"
        compare("local engine", statistics.median(ours), other, statistics.median(spent))


def _command(config: Config) -> list[str]:
    return ["floa", "run", "engine=flower", *(f"{key}={value}" for key, value in config.items())]


def flower(data: Config, scratch: Path) -> None:
    """From the command to its end, SuperLink and Ray included. Both find their data cached."""
    _write_hub_copy(assemble(validate(PLAIN | data)), scratch / "hub")

    def quickstart() -> None:
        with private_superlink("") as link:
            link.submit(
                Path(__file__).parent / "quickstart",
                {"num-supernodes": 100, "client-resources-num-cpus": 1},
                "--run-config",
                f'dataset="{scratch}/hub" result="{scratch}/accuracy"',
            )

    theirs = seconds(quickstart, 1, 0)
    # Flower carries on when every node fails, and the time would then say nothing.
    if (reached := float((scratch / "accuracy").read_text())) < 0.5:
        raise SystemExit(f"the quickstart-style app did not learn: it reached {reached:.1%}")
    other = f"quickstart style, to {reached:.1%}"
    for name, config in (("fedavg", PLAIN), ("fl-oa", YARDSTICK)):
        started = time.perf_counter()
        subprocess.run(_command(config | data | {"output-dir": f"{scratch}/{name}"}), check=True)
        compare(f"{name} on Flower", time.perf_counter() - started, other, theirs)


def _write_hub_copy(experiment: Experiment, folder: Path) -> None:
    import datasets
    from PIL import Image

    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(10)})
    parts: dict[str, Any] = {"train": experiment.data.train, "test": experiment.data.test}
    for name, part in parts.items():
        columns = {
            "image": [Image.fromarray(i[0]) for i in part.inputs.numpy()],
            "label": part.targets,
        }
        datasets.Dataset.from_dict(columns, features).to_parquet(folder / f"{name}.parquet")
    datasets.load_dataset(str(folder))


def cone(data: Config, scratch: Path) -> None:
    """The auditor's time against that of the round's devices together."""
    spent = {"collect": 0.0, "audit": 0.0}

    def timed(name: str) -> Any:
        work = getattr(InProcess, name)

        def measured(*arguments: Any) -> Any:
            started = time.perf_counter()
            result = work(*arguments)
            spent[name] += time.perf_counter() - started
            return result

        return patch.object(InProcess, name, measured)

    experiment = assemble(validate(PLAIN | data | {"strategy": "fl-oa-cone"}))
    list(play(experiment, 2))
    with timed("collect"), timed("audit"):
        list(play(experiment, 50))
    audit = spent["audit"] / 50
    compare("the auditor's round", audit, "the devices', batched", spent["collect"] / 50)
    spent["collect"], experiment.learner.group_size = 0.0, 1
    with timed("collect"):
        list(play(experiment, 50))
    compare("the auditor's round", audit, "the devices', each alone", spent["collect"] / 50)


def memory(data: Config, scratch: Path) -> None:
    """ResNet-18 on Flower. The figure is the proportional set size of all processes together."""
    config: Config = (
        YARDSTICK | data | {"dataset": "cifar10", "model": "resnet18", "num-server-rounds": 4}
    )
    metrics, peaks = scratch / "metrics.jsonl", dict[int, int]()
    with subprocess.Popen(_command(config | {"output-dir": str(scratch)})) as process:
        while process.poll() is None:
            total = 0
            with suppress(psutil.Error):
                for member in psutil.Process().children(recursive=True):
                    total += member.memory_full_info().pss
            round_ = 1 + (len(metrics.read_text().splitlines()) if metrics.exists() else 0)
            peaks[round_] = max(peaks.get(round_, 0), total)
            time.sleep(0.2)
    for round_ in range(1, 5):
        print(f"round {round_}: peak {peaks[round_] / 1e9:.2f} GB")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (local, flower, cone, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--data-dir", default="")
    arguments = parser.parse_args()
    os.environ["PATH"] = search_path()
    for part in arguments.parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[part]({"data-dir": arguments.data_dir}, Path(folder))
