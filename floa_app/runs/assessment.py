"""A closer look at the saved model: each site's own figures, and where the model errs."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from floa_app.data.examples import Data
from floa_app.data.schema import in_own_units, shown_classes, target_names
from floa_app.data.sites import rows_by_site
from floa_app.finishing.finish import Finish
from floa_app.parties.experiment import Experiment
from floa_app.runs.folder import Line
from floa_app.training.evaluation import Evaluator
from floa_app.training.scores import Threshold, predicted_classes
from strategies.protocol.global_model import GlobalModel

_MOST_POINTS, _MOST_TARGETS = 2000, 12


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
    return found, errors_of(data, outputs, finish.threshold)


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
        return {"classes": shown_classes(about), "counts": np.c_[found, counts].tolist()}
    if data.objective or outputs.numel() != targets.numel():  # they have another meaning
        return {}
    actual, predicted = (in_own_units(values, about).T for values in (targets, outputs))
    shown = slice(None, None, -(-len(targets) // _MOST_POINTS))
    return {
        "targets": [
            {
                "name": name,
                "mean-error": float(np.abs(said - real).mean()),
                "actual": real[shown].tolist(),
                "predicted": said[shown].tolist(),
            }
            for name, real, said in zip(
                target_names(about)[:_MOST_TARGETS], actual, predicted, strict=False
            )
        ]
    }
