"""A model's predictions for data in memory, by the same way as those of `floa predict`."""

import copy
import json
import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
from torch.utils.data import Dataset

from floa_app.api.data import as_array, collated, held_arrays, held_table
from floa_app.api.isolation import Scope
from floa_app.data.schema import shown_classes
from floa_app.data.tables.headers import tidy
from floa_app.finishing.finish import Finish
from floa_app.parties.experiment import Experiment
from floa_app.serving.prediction import predicted
from floa_app.serving.saved import SavedModel
from floa_app.settings.given import Given
from floa_app.settings.model import Settings
from floa_app.support.errors import InputError, blame
from floa_app.training.network import Network
from strategies.protocol.global_model import GlobalModel

Labels = Mapping[str, Any]
"""The classes as the caller had them, by their text."""


def snapshot(
    experiment: Experiment, model: GlobalModel, settings: Settings, finish: Finish
) -> SavedModel:
    """What opening the saved model would give."""
    network = experiment.learner.network
    module = copy.deepcopy(network.module)
    module.load_state_dict(network.state_dict(model))
    about = json.loads(json.dumps(experiment.data.description()))
    sites = experiment.data.sites.devices if experiment.data.sites else ()
    return SavedModel(Network(module.cpu().eval()), about, settings, finish, sites)


def labels_in(tables: Sequence[pd.DataFrame], experiment: Experiment) -> Labels:
    targets = experiment.data.preprocessing.get("targets") if experiment.data.classes else None
    return {
        str(value).strip(): value
        for table in tables
        for name, column in table.items()
        if targets and tidy(name) == targets[0]["name"]
        for value in column.unique()
    }


@dataclass(frozen=True)
class Predictor:
    saved: SavedModel
    labels: Labels = field(default_factory=dict)

    def __call__(self, data: Any, probabilities: bool, site: Any, threshold: float | None) -> Any:
        saved = self.saved.used_with(None if site is None else str(site), threshold)
        is_table = self.saved.about["preprocessing"].get("kind") == "table"
        if is_table and isinstance(data, Mapping):
            data = pd.DataFrame(data)
        with Scope().entered():
            with blame("the data to predict for"):
                source = Path(data) if isinstance(data, str | os.PathLike) else self._held(data)
            inputs, found = predicted(saved, source, saved.settings)
        for warning in inputs.warnings:
            warnings.warn(warning, stacklevel=3)
        is_frame = isinstance(data, pd.DataFrame | pd.Series)
        if isinstance(data, str | os.PathLike):
            found = found.set_axis(inputs.known_by.iloc[:, 0].loc[found.index])
        elif is_table:  # whose empty rows the reader leaves out
            found = found.reindex(range(1, len(data) + 1))
        found = self._chosen(found.set_axis(data.index) if is_frame else found, probabilities)
        return found if is_frame or isinstance(data, str | os.PathLike) else found.to_numpy()

    def _held(self, data: Any) -> Given:
        how = self.saved.about["preprocessing"]
        if isinstance(data, Dataset):
            data = collated(data)[0]
        if how.get("kind") != "table":
            return held_arrays("<data>", inputs=data)
        if not isinstance(data, pd.DataFrame):
            rows, names = as_array(data), [own["name"] for own in how["features"]]
            if rows.ndim not in (1, 2) or rows[:1].size != len(names):
                raise InputError(f"each row needs a value for each of: {', '.join(names)}")
            data = pd.DataFrame(rows, columns=names)
        return held_table(data, "<data>")

    def _chosen(self, found: pd.DataFrame, probabilities: bool) -> pd.Series | pd.DataFrame:
        own = self._own_labels()
        if probabilities:
            chances = found.filter(regex="^probability ")
            if chances.columns.empty:
                raise InputError("this model predicts no classes, so it has no probabilities")
            names = chances.columns.str.removeprefix("probability ")
            return chances.set_axis([own.get(name, name) for name in names], axis=1)
        if "prediction" not in found:
            return found.rename(columns=lambda name: name.removeprefix("prediction "))
        return (
            found["prediction"].map(lambda name: own.get(name, name)) if own else found.prediction
        )

    def _own_labels(self) -> Labels:
        """A folder keeps them as text, so numbers and truth values are read back."""
        names = shown_classes(self.saved.about)
        if all(name in self.labels for name in names):
            return {name: self.labels[name] for name in names}
        if {*names} <= {"True", "False"}:
            return {name: name == "True" for name in names}
        with suppress(ValueError):
            numbers = pd.to_numeric(pd.Series(names)).tolist()
            if len({*numbers}) == len(names):
                return dict(zip(names, numbers, strict=True))
        return {}
