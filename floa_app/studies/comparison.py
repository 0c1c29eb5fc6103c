"""`floa compare`: was federating worth it, for each site?"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from floa_app.data.sites import rows_by_site
from floa_app.parties.experiment import Experiment
from floa_app.runs.assessment import finished_outputs, tested_rows
from floa_app.runs.finish_file import read_finish
from floa_app.runs.folder import FORMAT_VERSION, Line, RunFolder
from floa_app.runs.measures import evaluator_of
from floa_app.runs.resuming import reopened
from floa_app.runs.summary import model_round
from floa_app.settings.model import Settings
from floa_app.studies.intervals import main_measure, with_intervals
from floa_app.studies.rivals import Rivals
from floa_app.support.errors import InputError
from floa_app.support.spreadsheets import one_line
from floa_app.support.tensor_files import read_tensors
from floa_app.training.batches import Job
from floa_app.training.evaluation import Evaluator
from floa_app.training.learner import Learner
from floa_app.training.state import MemoryStore
from floa_app.training.trainers.sgd import SGD
from strategies.protocol.global_model import GlobalModel
from strategies.sampling import round_size
from strategies.seeding import derive_seed
from strategies.server_optimizers import AnnealedAdam
from strategies.server_steps import About, State

WAYS = (
    *("alone", "linear-alone", "trees-alone", "federated", "adapted"),
    *("pooled", "linear-pooled", "trees-pooled"),
)

_SHOWN = {
    "accuracy": ("accuracy", 1),
    "auroc": ("AUROC", 3),
    "average-precision": ("average precision", 3),
    "r2": ("R²", 3),
    "c-index": ("C-index", 3),
    "perplexity": ("perplexity", 1),
}
_MOST_ROWS = 50


def require_sites(settings: Settings) -> None:
    if not settings.data.has_sites:
        raise InputError("compare needs a simulation with sites or site-column")


def compare(folder: RunFolder) -> Line:
    """A row for each site, and last one for all. It is saved as the run's `comparison.json`."""
    require_sites(settings := folder.settings())
    file, finish = folder.saved_model(), read_finish(folder)
    plain = settings.changed(
        strategy="fedavg",
        strategy_options="",
        trainer="",
        trainer_options="",
        cleanse=False,
        root_start=0,
    )
    experiment = reopened(folder, plain)[1]
    data, test = experiment.data, replace(evaluator_of(experiment), threshold=finish.threshold)
    assert data.sites is not None
    rounds, count = model_round(folder.read_json("summary.json")), len(data.sites.devices)
    others, model = _Others(experiment, test, rounds), _saved(experiment, file)
    outputs = {"federated": finish.calibration(test.kept_outputs(model))}
    if settings.training.adapt:
        outputs["adapted"] = finished_outputs(data, test, model, finish)
    together = round_size(count, settings.run.fraction_train)
    outputs |= others.outputs("pooled", np.arange(len(data.train.targets)), test.rows, together)
    tests, targets = tested_rows(data), data.test.targets
    measure = main_measure(test, test.figures(outputs["federated"], targets))
    # A site alone keeps the rows that it lent to the root set.
    own_rows, rows = rows_by_site(data.sites.of_train, count), []
    alone: dict[str, Tensor] = {}
    for k, (name, own) in enumerate(zip(data.sites.names, tests, strict=True)):
        row: Line = {"name": name, "test-examples": len(own)}
        # With no test examples of its own, a site is judged on everyone's.
        own = own if len(own) or k >= count else test.rows
        found = others.outputs("alone", own_rows[k], own) if k < count else {}
        for way in found if row["test-examples"] else ():
            alone.setdefault(way, torch.zeros_like(outputs["pooled"]))[own] = found[way]
        found |= {way: every[own] for way, every in outputs.items()}
        if "adapted" in found and not row["test-examples"] and k < count:
            as_its = {name: test.rows}
            found["adapted"] = finish.outputs(
                model, test.kept_outputs(model), as_its, test.outputs_at
            )
        rows.append(row | (with_intervals(test, measure, found, targets[own]) if len(own) else {}))
    outputs |= alone if sum(map(len, tests[:count])) == len(targets) else {}
    whole = with_intervals(test, measure, outputs, targets)
    rows.append({"name": "all sites", "test-examples": len(targets), **whole})
    if settings.defence.privacy_epsilon:
        rows[-1]["outside-epsilon"] = "alone and pooled are trained without noise, and are not kept"
    folder.write(
        "comparison.json", compared := {"rounds": rounds, "measure": measure, "sites": rows}
    )
    return compared


def show(compared: Line, say: Callable[[str], None]) -> None:
    """A table for each measure, and then what each site gains."""
    rows = compared["sites"]
    shown, ways = rows[:-1][:_MOST_ROWS] + rows[-1:], [w for w in WAYS if any(w in r for r in rows)]
    names = [one_line(row["name"]) for row in shown]
    width = max(map(len, [*names, *(title for title, _ in _SHOWN.values())]))
    known = {key: own for key, own in _SHOWN.items() if key in rows[-1]["pooled"]}
    titles = known or {own: (own, 3) for own in rows[-1]["pooled"]}
    for key, (title, digits) in titles.items():
        kinds, places = ("".join(f"{way.rpartition('-')[k]:>10}" for way in ways) for k in (0, 2))
        say(f"\n{'':{width + 10}}{kinds}".rstrip(" "))
        say(f"{title:{width + 2}}  tested{places}")
        for name, row in zip(names, shown, strict=True):
            values = (row.get(way, {}).get(key) for way in ways)
            cells = (f"{'–':>10}" if v is None else f"{v:10.{digits}f}" for v in values)
            say(f"  {name:{width}}  {row['test-examples']:6}{''.join(cells)}")
    title, digits = titles.get(compared["measure"], (compared["measure"], 3))
    say(f"\nThe gain in {title} over the best model alone, with its 95% interval:")
    for name, row in zip(names, shown, strict=True):
        say(f"  {name:{width}}  {_gain(row['gain'], digits) if 'gain' in row else '–'}")
    if any(not row["test-examples"] for row in rows):
        say("A site with no test examples of its own is judged on the whole test set.")
    if "outside-epsilon" in rows[-1]:
        say(f"These figures are outside ε: {rows[-1]['outside-epsilon']}.")


def _gain(gain: Line, digits: int) -> str:
    low, high = gain["interval"]
    verdict = "a gain" if low > 0 else "a loss" if high < 0 else "may be noise"
    value, low, high = (f"{own:+.{digits}f}" for own in (gain["value"], low, high))
    return f"{value} ({low} to {high}) over {gain['over']}: {verdict}"


def _saved(experiment: Experiment, file: Path) -> GlobalModel:
    state = read_tensors(file, FORMAT_VERSION)[0]
    return experiment.initial_model.with_state(state).to(experiment.device)


@dataclass(frozen=True)
class _Others:
    """The models that the run is compared with."""

    experiment: Experiment
    test: Evaluator
    rounds: int

    def outputs(
        self, place: str, rows: np.ndarray, tested: Tensor, devices: int = 1
    ) -> dict[str, Tensor]:
        """By the way's name. The rivals get the validation rows too, as they need none."""
        own = self._trained(np.setdiff1d(rows, self.experiment.split.validation), devices)
        rivals = Rivals(self.experiment.data)
        found = {f"{kind}-{place}": rivals.outputs(kind, rows, tested) for kind in rivals.kinds}
        return {place: self.test.outputs_at(own, tested), **found}

    def _trained(self, rows: np.ndarray, devices: int) -> GlobalModel:
        """By the run's recipe and plain SGD, with as much in a batch as `devices` would see."""
        experiment = self.experiment
        state: State = {}
        usual, model, server = experiment.learner, experiment.initial_model, experiment.server
        recipe = replace(usual.recipe, batch_size=usual.recipe.batch_size * devices)
        learner, optimizer = Learner(usual.network, usual.examples, recipe, SGD()), server.optimizer
        if isinstance(optimizer, AnnealedAdam):  # its penalty is worth a fixed number of rows
            share = len(rows) / sum(map(len, experiment.split.devices))
            optimizer = replace(optimizer, decay=optimizer.decay / share)
        for round_ in range(1, self.rounds + 1):
            job = Job(rows, derive_seed(experiment.seed, "comparison", round_))
            (trained,) = learner.train(model, round_, [job], MemoryStore())
            step, state = optimizer(trained.update, About(model, 1), state)
            weights = model.weights + server.learning_rate * step
            model = GlobalModel(model.layout, weights, trained.buffers)
        return model
