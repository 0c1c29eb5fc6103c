"""`floa compare`: was federating worth it, for each site?"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from floa_app.data.sites import rows_by_site
from floa_app.parties.experiment import Experiment
from floa_app.runs.assessment import tested_rows
from floa_app.runs.folder import FORMAT_VERSION, Line, RunFolder
from floa_app.runs.measures import evaluator_of
from floa_app.runs.resuming import reopened
from floa_app.runs.summary import model_round
from floa_app.settings.model import Settings
from floa_app.support.errors import InputError
from floa_app.support.spreadsheets import one_line
from floa_app.support.tensor_files import read_tensors
from floa_app.training.batches import Job
from floa_app.training.learner import Learner
from floa_app.training.state import MemoryStore
from floa_app.training.trainers.sgd import SGD
from strategies.protocol.global_model import GlobalModel
from strategies.sampling import round_size
from strategies.seeding import derive_seed

WAYS = ("alone", "federated", "pooled")

_SHOWN = {
    "accuracy": ("accuracy", 1),
    "auroc": ("AUROC", 3),
    "r2": ("R²", 3),
    "perplexity": ("perplexity", 1),
}
_MOST_ROWS = 50


def require_sites(settings: Settings) -> None:
    if not settings.data.has_sites:
        raise InputError("compare needs a simulation with sites or site-column")


def compare(folder: RunFolder) -> list[Line]:
    """A row for each site, and last one for all. It is saved as the run's `comparison.json`."""
    require_sites(settings := folder.settings())
    file = folder.saved_model()
    plain = settings.changed(
        strategy="fedavg", strategy_options="", trainer="", trainer_options="", cleanse=False
    )
    experiment = reopened(folder, plain)[1]
    data, test = experiment.data, evaluator_of(experiment)
    assert data.sites is not None
    rounds, count = model_round(folder.read_json("summary.json")), len(data.sites.devices)
    # A site alone keeps the rows that it lent to the root set.
    unused = experiment.split.validation
    own_rows = [np.setdiff1d(own, unused) for own in rows_by_site(data.sites.of_train, count)]
    every_row = np.setdiff1d(np.arange(len(data.train.targets)), unused)
    together = round_size(count, settings.run.fraction_train)
    outputs = {
        "federated": test.outputs(_saved(experiment, file)),
        "pooled": test.outputs(_trained(experiment, every_row, rounds, together)),
    }
    tests, targets = tested_rows(data), data.test.targets
    alone, has_own = (
        torch.zeros_like(outputs["pooled"]),
        torch.zeros_like(targets, dtype=torch.bool),
    )
    rows: list[Line] = []
    for k, (name, own) in enumerate(zip(data.sites.names, tests, strict=True)):
        row: Line = {"name": name, "test-examples": len(own)}
        if k < count:
            # With no test examples of its own, a site is judged on everyone's.
            own = own if len(own) else test.rows
            found = replace(test, rows=own).outputs(_trained(experiment, own_rows[k], rounds))
            row["alone"] = test.figures(found, targets[own])
            if row["test-examples"]:
                alone[own], has_own[own] = found, True
        if len(own):
            row |= {way: test.figures(found[own], targets[own]) for way, found in outputs.items()}
        rows.append(row)
    outputs |= {"alone": alone} if has_own.all() else {}
    whole = {way: test.figures(found, targets) for way, found in outputs.items()}
    rows.append({"name": "all sites", "test-examples": len(targets), **whole})
    if settings.defence.privacy_epsilon:
        rows[-1]["outside-epsilon"] = "alone and pooled are trained without noise, and are not kept"
    folder.write("comparison.json", {"rounds": rounds, "sites": rows})
    return rows


def show(rows: list[Line], say: Callable[[str], None]) -> None:
    shown = rows[:-1][:_MOST_ROWS] + rows[-1:]
    names = [one_line(row["name"]) for row in shown]
    width = max(map(len, names))
    known = {key: own for key, own in _SHOWN.items() if key in rows[-1]["pooled"]}
    for key, (title, digits) in (known or {own: (own, 3) for own in rows[-1]["pooled"]}).items():
        say(f"\n{title:{width + 2}}  tested" + "".join(f"{way:>11}" for way in WAYS))
        for name, row in zip(names, shown, strict=True):
            values = (row.get(way, {}).get(key) for way in WAYS)
            cells = (f"{'–':>11}" if v is None else f"{v:11.{digits}f}" for v in values)
            say(f"  {name:{width}}  {row['test-examples']:6}{''.join(cells)}")
    if any(not row["test-examples"] for row in rows):
        say("A site with no test examples of its own is judged on the whole test set.")
    if "outside-epsilon" in rows[-1]:
        say(f"These figures are outside ε: {rows[-1]['outside-epsilon']}.")


def _saved(experiment: Experiment, file: Path) -> GlobalModel:
    state, initial = read_tensors(file, FORMAT_VERSION)[0], experiment.initial_model
    buffers = {name: state[name] for name in initial.buffers}
    return GlobalModel(initial.layout, initial.layout.flatten(state), buffers).to(experiment.device)


def _trained(
    experiment: Experiment, rows: np.ndarray, rounds: int, devices: int = 1
) -> GlobalModel:
    """Plain SGD for the run's number of steps, with as much in a batch as `devices` would see."""
    usual, model = experiment.learner, experiment.initial_model
    recipe = replace(usual.recipe, batch_size=usual.recipe.batch_size * devices)
    learner = Learner(usual.network, usual.examples, recipe, SGD())
    for round_ in range(1, rounds + 1):
        job = Job(rows, derive_seed(experiment.seed, "comparison", round_))
        (trained,) = learner.train(model, round_, [job], MemoryStore())
        model = GlobalModel(model.layout, model.weights + trained.update, trained.buffers)
    return model
