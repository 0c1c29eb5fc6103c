"""Each path on an accelerator against the same path on the CPU."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from attacks import ATTACKS
from benchmarks.handmade import make_experiment, play, random_images
from floa_app.data.split import SplitPlan
from floa_app.training.recipe import Recipe
from floa_app.training.trainers import TRAINERS
from strategies.protocol.encodings import ENCODINGS
from strategies.rules import RULES, floa
from strategies.seeding import generator

Case = Callable[[torch.device], Tensor]

_TOLERANCE = 1e-2  # a ReLU or a mask can fall the other way on a rounding difference

ON_ANY_DATA = [name for name in ATTACKS if name != "rare-word"]


def _audit(count: int, decimals: int, device: torch.device) -> Tensor:
    values = torch.randn(count + 1, 1_200_001, generator=torch.Generator().manual_seed(0))
    values = (values + values[0]).round(decimals=decimals).to(device)
    audit = floa.plain_audit if device.type == "cpu" else floa.audit
    verdict = audit(values[1:], values[0])
    return torch.cat([verdict.scores, verdict.scales])


def _progress(model: str, side: int, device: torch.device, **choices: Any) -> Tensor:
    """How far two rounds move the model."""
    plan = SplitPlan(8, "dirichlet", 1.0, root_size=40)
    choices.setdefault("recipe", Recipe(steps=2, batch_size=16, learning_rate=0.01))
    experiment = make_experiment(random_images(240, side).to(device), model, plan, **choices)
    results = [result for _, result in play(experiment, 2)]
    if results[0].skipped:
        raise RuntimeError(f"{results[0].skipped}: {results[0].records[0].reason}")
    return results[-1].model.weights - experiment.initial_model.weights


def cases() -> Iterator[tuple[str, Case]]:
    for count, decimals in [(1, 6), (5, 6), (8, 0)]:
        yield f"audit of {count}, {decimals} decimals", partial(_audit, count, decimals)
    small = partial(_progress, "mlp", 8)
    yield from ((f"rule {name}", partial(small, strategy=name)) for name in RULES)
    yield from ((f"attack {name}", partial(small, attack=name)) for name in ON_ANY_DATA)
    yield from ((f"upload {name}", partial(small, upload=name)) for name in ENCODINGS)
    yield from ((f"trainer {name}", partial(small, trainer=t())) for name, t in TRAINERS.items())
    extras = Recipe(0, 1, 16, 0.01, 0.9, weight_decay=1e-3, clip_norm=1, augment=True)
    yield "epochs, decay, clipping, flip-and-crop", partial(_progress, "cnn", 16, recipe=extras)
    gentle = Recipe(steps=2, batch_size=16, learning_rate=1e-5)
    for model in ("cnn", "resnet18", "resnet50"):
        yield f"model {model}", partial(_progress, model, 32, strategy="fl-oa", recipe=gentle)


def check_everything(device: torch.device) -> list[str]:
    """Print each case's relative difference, and return the names of those that fail."""
    failures = []
    # TF32 convolutions, PyTorch's default, round far more coarsely than the CPU does.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), noise_from_the_cpu():
        for name, case in cases():
            try:
                expected, found = case(torch.device("cpu")), case(device).cpu()
                difference = float((found - expected).norm() / expected.norm())
            except Exception as error:
                difference, name = torch.nan, f"{name} ({error!r})"
            print(f"{name}: {difference:.1e}", flush=True)
            if not difference <= _TOLERANCE:
                failures.append(name)
    return failures


def noise_from_the_cpu() -> Any:
    """A GPU's generator gives other numbers, which would hide a real difference."""
    return patch("floa_app.parties.attackers.generator", lambda *key, device: generator(*key))
