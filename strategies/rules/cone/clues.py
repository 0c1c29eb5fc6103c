"""What a site's owner can act on: the classes that look swapped, and the columns that stand out.

Clues are summed over a device's updates. They explain a finding, and never make one.
"""

from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from strategies.rules.cone.confusion import Confusion
from strategies.rules.cone.signs import MOST_RISING
from strategies.rules.cone.view import View
from strategies.rules.numerics.arithmetic import ratio
from strategies.rules.root_data import Rehearsal

_MOST_NAMED, _LONGEST_NAME = 3, 20
_KEPT = 0.9  # of a device's clues, at each update that adds to them
_CLEAR_PAIR = 0.6  # of all that a class's examples are pulled to, and of the strongest pair
_NEARLY_ALL = 0.9
_SOMEWHAT_SWAPPED = 0.1
_FAR, _STEADY = 6, 0.8  # standard deviations; the share of the change that a mean explains
_NORMAL_SPREAD = 1.4826  # standard deviations in a median absolute deviation


@dataclass(frozen=True)
class Clues:
    """This round's clues, and those that `memory` has of earlier ones.

    Attributes:
        swapped: Each update's measure of that sign.
    """

    memory: MutableMapping[str, Tensor]
    view: View
    rehearsal: Rehearsal
    confusion: Confusion
    swapped: Tensor

    def about_labels(self, device: int, row: int, is_odd: bool) -> str:
        """The classes that the device's odd updates seem to confuse, if that is clear."""
        classes = self.rehearsal.names.classes
        if self.rehearsal.mislabelled is not None:
            now = torch.stack([self.swapped[row], self.swapped.new_ones(())]) * is_odd
            if ratio(*self._added(f"swapped/{device}", now)) < _SOMEWHAT_SWAPPED:
                return ""
            if not self.rehearsal.has_classes:
                return "its high and low targets look reversed"
            return f"the labels {_listed(map(_quoted, classes or ['0', '1']))} look swapped"
        # Reversed training raises most outputs, and would look like labels that are never right.
        is_telling = is_odd and self.view.falling[row] > -MOST_RISING
        # Or it is short, being a mixture of classes. Wrong labels make long updates.
        is_telling = is_telling and self.view.lengths[row] > self.view.bound
        if is_telling and (pulls := self.confusion.matrix(row)) is not None:
            self._added(f"confused/{device}", pulls)
        if (matrix := self.memory.get(f"confused/{device}")) is None:
            return ""
        classes = classes or [str(k) for k in range(len(matrix))]
        shown = [f"{_quoted(classes[k])} as {_quoted(classes[c])}" for k, c in _pairs(matrix)]
        return f"it seems to label {_listed(shown)}" if shown else ""

    def about_columns(self, device: int, row: int) -> str:
        """The columns in which the device's values seem to lie far from the root data's."""
        if self.view.is_projected or (moments := self._moments) is None:
            return ""
        of_bias, products, of_weights = self._added(f"columns/{device}", moments[row], 1)
        is_steady = ratio(products.square(), of_bias * of_weights) > _STEADY
        distances, names = (ratio(products, of_bias).abs() * is_steady).tolist(), self._columns
        ranked = sorted(zip(distances, names, strict=True), reverse=True)
        shown = [_quoted(name) for distance, name in ranked if distance > _FAR]
        return f"its values seem far from the others' in {_listed(shown)}" if shown else ""

    def forget_labels(self, device: int) -> None:
        """Drop those clues about a device against which no evidence stands."""
        for kind in ("swapped", "confused"):
            self.memory.pop(f"{kind}/{device}", None)

    def _added(self, key: str, now: Tensor, kept: float = _KEPT) -> Tensor:
        self.memory[key] = now + kept * self.memory.get(key, 0 * now).to(now)
        return self.memory[key]

    @property
    def _columns(self) -> Mapping[str, int]:
        return self.rehearsal.names.columns

    @cached_property
    def _moments(self) -> Tensor | None:
        """For each update and column, what regresses its first weights' change on their bias's.

        A weight changes by its bias's change times its input. So the slope is the device's mean
        input, here in standard deviations from the root data's median.
        """
        if (rows := self.rehearsal.table) is None or self.view.layout is None:
            return None
        layers = self.view.layout.views(self.view.rows).values()
        firsts = [0, *accumulate(self._columns.values())][:-1]
        for weight, bias in pairwise(layers):
            if weight.shape == (*bias.shape, rows.shape[1]):
                middle = (values := rows[:, firsts].double()).median(dim=0).values
                spread = _NORMAL_SPREAD * (values - middle).abs().median(dim=0).values
                bias = bias.double()[..., None]
                changes = ratio(weight[..., firsts] - middle * bias, spread)
                terms = bias.square().expand_as(changes), bias * changes, changes.square()
                return torch.stack(terms, dim=1).sum(dim=2).cpu()
        return None


def _pairs(matrix: Tensor) -> Iterator[tuple[int, int]]:
    """The classes whose examples are pulled away from them, each with the one class they go to."""
    if matrix.trace() > -_CLEAR_PAIR * matrix.diagonal().abs().sum():
        return
    gains, labels = matrix.max(dim=0)
    strengths = gains.minimum(-matrix.diagonal())
    is_clear = gains > _CLEAR_PAIR * matrix.topk(3, dim=0).values.clamp(min=0).sum(dim=0)
    # A wrong label gains at least what the right one loses. Reversed training spreads that loss.
    is_clear &= gains > _NEARLY_ALL * -matrix.diagonal()
    least = _CLEAR_PAIR * max(float(strengths.max()), float(matrix.diagonal().max()), 0)
    for k in strengths.argsort(descending=True).tolist():
        if is_clear[k] and strengths[k] > least:
            yield k, int(labels[k])


def _quoted(name: str) -> str:
    return f"'{name}'" if len(name) <= _LONGEST_NAME else f"'{name[: _LONGEST_NAME - 1]}…'"


def _listed(items: Iterable[str]) -> str:
    *first, last = (every := list(items))[:_MOST_NAMED]
    if len(every) > _MOST_NAMED:
        return f"{', '.join([*first, last])} and {len(every) - _MOST_NAMED} more"
    return f"{', '.join(first)} and {last}" if first else last
