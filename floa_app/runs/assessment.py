"""A closer look at the saved model: each site's own figures, and where the model errs."""

from dataclasses import replace
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from floa_app.data.examples import Data
from floa_app.data.schema import column_widths, in_own_units, shown_classes, target_names
from floa_app.data.sites import rows_by_site
from floa_app.finishing.finish import Finish
from floa_app.parties.experiment import Experiment
from floa_app.runs.folder import Line
from floa_app.training.evaluation import Evaluator
from floa_app.training.scores import Threshold, predicted_classes, probabilities
from strategies.protocol.global_model import GlobalModel

_MOST_POINTS, _MOST_TARGETS = 2000, 12
_MOST_COLUMNS, _MOST_SHUFFLED, _BINS = 300, 4096, 100


def assess(
    experiment: Experiment, test: Evaluator, model: GlobalModel, finish: Finish, adapt: bool
) -> tuple[Line, Line]:
    """What the summary says of the saved model as `floa predict` uses it, and `errors.json`."""
    data, outputs = experiment.data, finished_outputs(experiment.data, test, model, finish)
    test, shared = (
        replace(test, threshold=finish.threshold),
        finish.calibration(test.kept_outputs(model)),
    )
    found: Line = {"final": test.figures(outputs, data.test.targets)}
    found |= {"threshold": finish.threshold.value} if finish.threshold else {}
    found |= {"shared": test.figures(shared, data.test.targets)} if adapt else {}
    if sites := _sites(experiment, test, outputs):
        kinds = {name: own.kind for name, own in finish.sites.items()}
        found["sites"] = [
            s | {"model": kinds.get(s["name"], "shared")} if adapt else s for s in sites
        ]
        for site, rows in zip(found["sites"], tested_rows(data), strict=True):
            if len(rows) and (alone := finish.alone.get(site["name"])):
                site["alone"] = test.figures(test.outputs_at(alone, rows), data.test.targets[rows])
    return found, errors_of(data, outputs, finish.threshold) | importances(data, test, model)


def importances(data: Data, test: Evaluator, model: GlobalModel) -> Line:
    """For a table: how much the loss rises when each column is shuffled among the test rows."""
    if not 0 < len(widths := column_widths(data.preprocessing)) <= _MOST_COLUMNS:
        return {}
    order = torch.randperm(len(test.rows), generator=torch.Generator().manual_seed(0))
    some = replace(test, rows=test.rows[order[:_MOST_SHUFFLED].to(test.rows.device)])
    targets, ends = test.examples.targets[some.rows], list(accumulate(widths.values()))

    def loss(start: int, end: int) -> float:
        def shuffled(inputs: Tensor) -> Tensor:
            return inputs.slice_scatter(inputs[:, start:end].roll(1, 0), 1, start, end)

        return float(test.recipe.mean_loss(some.outputs(model, shuffled), targets))

    usual = loss(0, 0)
    rises = (loss(end - own, end) - usual for end, own in zip(ends, widths.values(), strict=True))
    return {"importances": dict(zip(widths, rises, strict=True))}


def finished_outputs(data: Data, test: Evaluator, model: GlobalModel, finish: Finish) -> Tensor:
    """For each test example, the calibrated output of its own site's model."""
    rows = dict(zip(data.sites.names if data.sites else (), tested_rows(data), strict=True))
    return finish.outputs(model, test.kept_outputs(model), rows, test.outputs_at)


def tested_rows(data: Data) -> list[Tensor]:
    """Each site's rows of the test set."""
    rows = rows_by_site(data.sites.of_test, len(data.sites.names)) if data.sites else []
    return [torch.from_numpy(own).to(data.test.targets.device) for own in rows]


def _sites(experiment: Experiment, test: Evaluator, outputs: Tensor) -> list[Line]:
    data, devices = experiment.data, experiment.split.devices
    names = data.sites.names if data.sites else ()
    return [
        {
            "name": name,
            "device": k if k < len(devices) else None,
            "train-examples": len(devices[k]) if k < len(devices) else 0,
            "test-examples": len(rows),
            **(test.figures(outputs[rows], data.test.targets[rows]) if len(rows) else {}),
        }
        for k, (name, rows) in enumerate(zip(names, tested_rows(data), strict=True))
    ]


def errors_of(data: Data, outputs: Tensor, threshold: Threshold | None) -> Line:
    """`errors.json`, for these outputs on the test set."""
    about, targets = data.description(), data.test.targets
    if data.classes:
        pairs = torch.stack([targets, predicted_classes(outputs, threshold)], dim=1).cpu().numpy()
        found, counts = np.unique(pairs, axis=0, return_counts=True)
        known = {"classes": shown_classes(about), "counts": np.c_[found, counts].tolist()}
        return known | (_by_probability(outputs, targets) if len(data.classes) == 2 else {})
    if data.objective or outputs.numel() != targets.numel():  # they have another meaning
        return {}
    actual, predicted = (in_own_units(values, about).T for values in (targets, outputs))
    shown = slice(None, None, -(-len(targets) // _MOST_POINTS))
    return {
        "targets": [
            {
                "name": name,
                "mean-error": float(np.abs(said - real).mean()),
                "spread": float(np.abs(real - real.mean()).mean()),
                "actual": real[shown].tolist(),
                "predicted": said[shown].tolist(),
            }
            for name, real, said in zip(
                target_names(about)[:_MOST_TARGETS], actual, predicted, strict=False
            )
        ]
    }


def _by_probability(outputs: Tensor, targets: Tensor) -> Line:
    """Bins of the second class's probability, rising: their mean, and each class's count.

    The bins are narrow for each class, so that the curves of a rare one are exact too.
    """
    chances, actual = probabilities(outputs)[:, 1], targets.cpu().numpy()
    if np.isnan(chances).any():
        return {}
    ranks, present = np.linspace(0, 1, _BINS + 1), np.unique(actual)
    edges = [np.quantile(chances[actual == own], ranks, method="nearest") for own in present]
    ends = np.unique(edges)
    places = np.searchsorted(ends, chances) + np.searchsorted(ends, chances, "right")
    bins = np.unique(places, return_inverse=True)[1]
    sizes, seconds = np.bincount(bins), np.bincount(bins, actual).astype(int)
    rows = zip(
        (np.bincount(bins, chances) / sizes).tolist(),
        (sizes - seconds).tolist(),
        seconds.tolist(),
        strict=True,
    )
    return {"by-probability": [list(own) for own in rows]}
