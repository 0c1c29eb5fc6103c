"""Evaluate the bound for a federation, and measure the loss that it is about."""

import math
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from torch import Tensor

from attacks.faults import Fault
from floa_app.assembly.experiment import assemble
from floa_app.parties.attackers import Threats
from floa_app.parties.experiment import Experiment
from floa_app.runs.folder import RunFolder
from floa_app.runs.rounds import rounds
from floa_app.settings.model import Settings
from floa_app.simulation.local_engine import local_engine
from floa_app.studies.bound.estimation import Estimate, Objective, estimate
from floa_app.studies.bound.theorem import Theorem
from floa_app.support.errors import InputError
from floa_app.support.files import write_json

FORMAT_VERSION = 1
_CLEAN_ROUNDS = 10
_POINTS = 7


def theorem_settings(settings: Settings) -> Settings:
    """The theorem is about plain averaging of plain SGD, with every device in every round."""
    if settings.training.local_epochs:
        raise InputError("the bound counts steps: set local-steps, not local-epochs")
    if "attack" not in settings.given:
        fault = "unreliable-1" if settings.threat.fault == "none" else settings.threat.fault
        settings = settings.changed(attack="none", fault=fault)
    return settings.changed(
        strategy="fedavg",
        strategy_options="",
        trainer="sgd",
        trainer_options="",
        fraction_train=1,
        server_optimizer="sgd",
        server_optimizer_options="",
    )


def study(settings: Settings, say: Callable[[str], None]) -> dict[str, Any]:
    settings = theorem_settings(settings)
    folder, experiment = RunFolder.planned(settings.run.output_dir, "bound"), assemble(settings)
    training, last_round = settings.training, settings.run.num_server_rounds
    faults, total = _faults(experiment), last_round * training.local_steps

    objective, clean = Objective(experiment), replace(experiment, threats=Threats(()))
    path = _path(clean, training.local_steps, min(_CLEAN_ROUNDS, last_round))
    found, devices = estimate(objective, list(path)), len(experiment.split.devices)
    theorem = Theorem(found.constants, training.learning_rate, total, devices, *faults)
    constants = (f"{name} {value:.3g}" for name, value in asdict(found.constants).items())
    say(f"Estimated: {', '.join(constants)}")
    say(f"{'local steps':>11} {'bound':>10} {'measured':>10}   (F(w) − F(w*) after {total} steps)")
    rows = []
    for steps in _grid(total):
        *_, last = _path(experiment, steps, total // steps)
        bound, measured = theorem.bound(steps), float(objective(last)) - found.least_loss
        say(f"{steps:>11} {f'{bound:.4g}' if bound < math.inf else 'none':>10} {measured:>10.4g}")
        rows.append(
            {
                "local-steps": steps,
                "bound": _number(bound),
                "cost": _number(theorem.cost(steps)),
                "measured": _number(measured),
            }
        )

    result = {
        "format-version": FORMAT_VERSION,
        "constants": asdict(found.constants),
        "fault-probability": theorem.probability,
        "recommended-local-steps": theorem.best_steps(),
        "failed-conditions": list(_failed_conditions(theorem, found, experiment)),
        "rows": rows,
    }
    _report(result, folder.path, say)
    return result


def _faults(experiment: Experiment) -> tuple[float, float, float]:
    """A device's mean chance of a fault in a round, and the fault's scale and noise."""
    if not experiment.threats.all:
        return 0.0, 1.0, 0.0
    threat, *others = experiment.threats.all
    if others or not isinstance(threat.attack, Fault):
        raise InputError(
            "the bound covers one kind of fault, such as attack=unreliable-1, and no attack"
        )
    chance = fmean(
        threat.chances.get(device, 0.0) for device in range(len(experiment.split.devices))
    )
    return chance / threat.every, threat.attack.scale, threat.attack.noise


def _grid(total: int) -> list[int]:
    """Divisors of the total, so that every run takes the same number of steps."""
    small = [steps for steps in range(1, math.isqrt(total) + 1) if total % steps == 0]
    divisors = sorted({*small, *(total // steps for steps in small)})
    wanted = (total ** (k / (_POINTS - 1)) for k in range(_POINTS))
    return sorted({min(divisors, key=lambda steps: abs(math.log(steps / goal))) for goal in wanted})


def _path(experiment: Experiment, steps: int, count: int) -> Iterator[Tensor]:
    learner = replace(experiment.learner, recipe=replace(experiment.learner.recipe, steps=steps))
    model = experiment.initial_model
    yield model.weights
    with tempfile.TemporaryDirectory() as scratch:
        store = experiment.make_store(Path(scratch))
        engine = local_engine(replace(experiment, learner=learner), store)
        yield from (result.model.weights for _, result in rounds(engine, model, count))


def _failed_conditions(theorem: Theorem, found: Estimate, experiment: Experiment) -> Iterator[str]:
    if not found.convex:
        yield "the loss is not convex"
    if theorem.learning_rate * found.constants.smoothness > 1:
        yield f"learning-rate is above 1/β = {1 / found.constants.smoothness:.3g}"
    sizes = [len(part) for part in experiment.split.devices]
    if max(sizes) - min(sizes) > 1:
        yield f"devices hold from {min(sizes)} to {max(sizes)} examples, not equally many"
    if theorem.bound(theorem.best_steps()) == math.inf:
        yield "the denominator of Equation 7 is not positive for any number of local steps"


def _number(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _report(result: dict[str, Any], folder: Path, say: Callable[[str], None]) -> None:
    from floa_app.studies.bound.plot import bound_figure

    write_json(folder / "bound.json", result)
    bound_figure(result).savefig(folder / "bound.png", dpi=110)
    say(
        f"Recommended local-steps: {result['recommended-local-steps']}, "
        f"at a fault rate of {result['fault-probability']:.3g}"
    )
    if failed := result["failed-conditions"]:
        say(f"The theorem does not hold here: {'; '.join(failed)}.")
        say("So the recommendation is only a heuristic: prefer the measured column.")
    say(f"Plot: {folder / 'bound.png'}")
