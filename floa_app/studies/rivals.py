"""What an engineer would try without us: scikit-learn's linear model and boosted trees."""

import warnings
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.multioutput import MultiOutputRegressor
from torch import Tensor

from floa_app.data.examples import Data, Examples
from floa_app.data.tables.encoding import TableEncoding

_MOST_INPUTS = {"linear": 4096, "trees": 512}
_LEAST_CHANCE = 1e-9
_ROWS_TO_STOP_EARLY = 10_000  # scikit-learn's own limit


@dataclass(frozen=True)
class Rivals:
    """They have their default settings, and a table's plain columns."""

    data: Data

    @property
    def kinds(self) -> list[str]:
        """Those that suit the data: none for texts, survival times or large images."""
        example = self.data.sample(1)[0]
        if self.data.objective or not example.is_floating_point():
            return []
        width = len(self._columns[0]) if self._columns else example.numel()
        return [kind for kind, most in _MOST_INPUTS.items() if width <= most]

    def outputs(self, kind: str, trained: np.ndarray, tested: Tensor) -> Tensor:
        """For the `tested` rows, as a network would give them, after fitting the `trained`."""
        rows, test = torch.from_numpy(trained).to(tested.device), self.data.test
        inputs, new = self._inputs(self.data.train, rows, kind), self._inputs(test, tested, kind)
        inputs[:, np.isnan(inputs).all(axis=0)] = 0  # trees refuse a column without any value
        targets = self.data.train.targets[rows].cpu().numpy()
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            if self.data.classes:
                found = self._log_chances(kind, inputs, targets, new)
            else:
                trees = MultiOutputRegressor(HistGradientBoostingRegressor(random_state=0))
                model = Ridge() if kind == "linear" else trees
                found = model.fit(inputs, targets.reshape(len(targets), -1)).predict(new)
        return torch.from_numpy(found).float().reshape(len(new), -1).to(tested.device)

    def _log_chances(
        self, kind: str, inputs: np.ndarray, targets: np.ndarray, new: np.ndarray
    ) -> np.ndarray:
        present, counts = np.unique(targets, return_counts=True)
        chances = np.zeros((len(new), len(self.data.classes)))
        stops = len(targets) > _ROWS_TO_STOP_EARLY and bool(counts.min() > 1)
        trees = HistGradientBoostingClassifier(early_stopping=stops, random_state=0)
        model = LogisticRegression() if kind == "linear" else trees
        chances[:, present] = (
            model.fit(inputs, targets).predict_proba(new) if present[1:].size else 1
        )
        return np.log(chances.clip(min=_LEAST_CHANCE))

    def _inputs(self, examples: Examples, rows: Tensor, kind: str) -> np.ndarray:
        inputs = examples.inputs_at(rows).flatten(1).cpu().numpy()
        if not self._columns:
            return inputs
        plain, flags = self._columns
        for value, flag in flags.items() if kind == "trees" else ():
            inputs[inputs[:, flag] > 0, value] = np.nan
        return inputs[:, plain]

    @cached_property
    def _columns(self) -> tuple[list[int], dict[int, int]] | None:
        """In a shaped table, the inputs that are no pieces, and each number's flag for missing."""
        if "made_for" not in self.data.preprocessing:
            return None
        plain: list[int] = []
        flags, start = {}, 0
        for column in TableEncoding.model_validate(self.data.preprocessing).features:
            is_number = column.categories is None
            plain += range(
                start, start + (1 + len(column.used_waves) if is_number else column.width)
            )
            if column.flags_missing:
                flags[start] = start + column.width - 1
            start += column.width
        return plain, flags
