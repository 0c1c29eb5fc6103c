"""Each path on an accelerator against the same path on the CPU."""

import math
import os
import runpy
import shlex
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

import torch
from torch import Tensor

from attacks import ATTACKS
from benchmarks.handmade import play
from benchmarks.slices import Slice
from floa_app.assembly.experiment import assemble
from floa_app.parties.secrecy import Simulated, SimulatedOnOwnData
from floa_app.runs.display import Display
from floa_app.settings.reading import read_arguments
from floa_app.simulation.detectors import with_detector
from floa_app.training.trainers import TRAINERS
from strategies.private.keystream import Keystream, repeatable_seed
from strategies.protocol.encodings import ENCODINGS
from strategies.rules import RULES, STEPS, floa
from strategies.seeding import generator

Case = Callable[[torch.device], Tensor]

TOLERANCE = 1e-2  # a ReLU or a mask can fall the other way on a rounding difference

ON_ANY_DATA = [name for name in ATTACKS if name not in ("rare-word", "rare-values")]

_SMALL = (
    "num-devices=8 fraction-train=1 partition=dirichlet concentration=1 root-size=40 local-steps=2 "
    "batch-size=16 learning-rate=0.01 num-server-rounds=2 strategy=fedavg attack=none"
)
_ATTACKED = "attack=sign-flip attack-fraction=0.125"
# The first steps of a deep model at a usual rate magnify any rounding.
_DEEP = "image-size=32 learning-rate=1e-5 num-devices=4 strategy=fl-oa"
_OPTIONS = {
    "fldetector": "strategy-options=window=1 num-server-rounds=4",
    "clipped-fine-tuning": "'strategy-options=every=1 steps=2'",
    "sleeper": "attack-options=wake=1",
    "sleeper-on-off": "attack-options=wake=1",
}
"""Without them, these would not come into play in so few rounds."""


def advance(now: Slice) -> bool:
    """Print the difference of each case that has not passed yet. False if one fails."""
    section, failed = f"checks on {now.machine}", []
    passed = now.found(section)
    with tempfile.TemporaryDirectory() as scratch:
        for name, case in cases(Path(scratch)).items():
            if name in passed or not now.may_start():
                continue
            try:
                difference, cause = difference_of(case, now.device), ""
            except Exception as error:
                difference, cause = math.nan, f" ({error!r})"
            print(f"{name}: {difference:.1e}{cause}", flush=True)
            if difference <= TOLERANCE:
                now.note(section, name, difference)
            else:
                failed.append(name)
    print(f"{len(now.found(section))} checks have passed. Failed: {', '.join(failed) or 'none'}")
    return not failed


def difference_of(case: Case, device: torch.device) -> float:
    """The distance between the case's results there and on the CPU, over the CPU's length."""
    with _as_on_the_cpu():
        expected, found = case(torch.device("cpu")), case(device)
    return float((found.cpu() - expected).norm() / expected.norm())


def cases(scratch: Path) -> dict[str, Case]:
    """By their names. Those with pretrained models write tiny ones into `scratch`."""
    runs = {
        **{f"rule {k}": f"strategy={k} {_ATTACKED} {_OPTIONS.get(k, '')}" for k in RULES},
        **{f"step {k}": f"strategy={k}+median {_ATTACKED}" for k in STEPS},
        **{f"attack {k}": f"attack={k} {_OPTIONS.get(k, '')}" for k in ON_ANY_DATA},
        **{f"upload {k}": f"upload={k}" for k in ENCODINGS},
        **{f"trainer {k}": f"trainer={k}" for k in TRAINERS},
        **{f"model {k}": f"model={k} {_DEEP}" for k in ("cnn", "resnet18", "resnet50")},
        "recipe": "model=cnn local-epochs=1 weight-decay=1e-3 clip-norm=1 augment=true",
        **{
            f"private {k}": f"private=true strategy={k} {_ATTACKED}"
            for k in ("fedavg", "fltrust", "fl-oa-cone")
        },
        # With a budget so large, the noise does not hide a wrong gradient.
        "differential privacy, mlp": "privacy-epsilon=100 privacy-clip=0.5",
        "differential privacy, cnn": "privacy-epsilon=100 model=cnn augment=true trainer=fl-oa",
        "differential privacy, private": "privacy-epsilon=8 private=true strategy=fl-oa-cone",
    }
    texts = "dataset={0}/texts.csv text-column=Text lora-rank=2 model=hf:{0}"
    pretrained = {
        "frozen backbone": "model=timm:{0}/resnet model-options=side=32",
        "LoRA, text": f"{texts}/bert label=Label strategy=fl-oa-cone",
        "LoRA, differential privacy": f"{texts}/bert label=Label privacy-epsilon=100",
        "LoRA, next word": f"{texts}/gpt objective=next-word partition=iid strategy=fltrust",
        "LoRA, images": "model=timm:{0}/resnet model-options=side=32 lora-rank=2",
    }
    return {
        "noise": lambda device: Keystream(repeatable_seed(0)).normal(1 << 20, device),
        **{f"audit of {n}": partial(_audit, n, places) for n, places in [(1, 6), (5, 6), (8, 0)]},
        **{name: partial(_progress, settings) for name, settings in runs.items()},
        **{name: partial(_tuned, settings, scratch) for name, settings in pretrained.items()},
    }


def _audit(count: int, decimals: int, device: torch.device) -> Tensor:
    values = torch.randn(count + 1, 1_200_001, generator=torch.Generator().manual_seed(0))
    values = (values + values[0]).round(decimals=decimals).to(device)
    audit = floa.plain_audit if device.type == "cpu" else floa.audit
    verdict = audit(values[1:], values[0])
    return torch.cat([verdict.scores, verdict.scales])


def _progress(changes: str, device: torch.device) -> Tensor:
    """How far a short run with these settings moves the model."""
    settings = read_arguments(shlex.split(f"{_SMALL} {changes} accelerator=cpu"))
    settings = with_detector(settings, Display()).changed(accelerator=device.type)
    with tempfile.TemporaryDirectory() as accounts:
        experiment = assemble(settings).with_accounts(Path(accounts))
        results = [result for _, result in play(experiment, settings.run.num_server_rounds)]
    for result in results:
        if failures := [own.reason for own in result.records if "crashed" in own.reason]:
            raise RuntimeError(failures[0])
        if result.skipped:
            raise RuntimeError(result.skipped)
    return results[-1].model.weights - experiment.initial_model.weights


def _tuned(changes: str, scratch: Path, device: torch.device) -> Tensor:
    """With an empty cache, or the GPU would be given the features that the CPU computed."""
    with tempfile.TemporaryDirectory() as empty, patch.dict(os.environ, FLOA_CACHE_DIR=empty):
        return _progress(changes.format(shlex.quote(str(_with_tiny_models(scratch)))), device)


@cache
def _with_tiny_models(folder: Path) -> Path:
    """The tests' random models and their texts, which need no network."""
    tiny = runpy.run_path(str(Path(__file__).parent.parent / "tests/tiny_models.py"))
    tiny["texts"]()[["Text", "Label"]].to_csv(folder / "texts.csv", index=False)
    tiny["write_models"](folder)
    return folder


@contextmanager
def _as_on_the_cpu() -> Iterator[None]:
    """Take away the differences that are meant, which would hide the others.

    They are TF32 convolutions, a GPU's generator in attacks, and secret noise on own data.
    """
    with (
        torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
        patch("floa_app.parties.attackers.generator", lambda *key, device: generator(*key)),
        patch.object(SimulatedOnOwnData, "noise_seed", Simulated.noise_seed),
    ):
        yield
