"""Which of many classes an update treats as which, read from its output layer.

Training adds each example's inputs to the output row of its label, and takes them from the rows
of the classes that the model predicts. So row c is a sum over the classes k, of an entry (c, k)
times k's mean inputs. Right labels make the diagonal positive. Examples of k that are labelled c
make (c, k) positive and (k, k) negative.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from strategies.rules.cone.view import View
from strategies.rules.numerics.arithmetic import ratio
from strategies.rules.root_data import Rehearsal

_MOST_CLASSES = 256  # for a matrix of them to be kept
_UNTRAINED = 3
_SMOOTHING = 0.1  # of the variance between the classes, since look-alikes are hard to tell apart


@dataclass(frozen=True)
class Confusion:
    """Of a round's updates. Nothing is computed until it is asked for."""

    view: View
    rehearsal: Rehearsal

    def matrix(self, row: int) -> Tensor | None:
        """That of the update in this row, over its length. None if it cannot be read."""
        if self._reading is None:
            return None
        rows = self._output_rows(self.view.rows[row])
        return ratio(rows @ self._reading[1], self.view.lengths[row]).float()

    def wrong_shares(self) -> Tensor:
        """For each update, about the share of its labels that are wrong, or 0 if that is unknown.

        It is how far the diagonal falls, over its fall in training on wrong labels alone. For an
        untrained model that hardly falls, and a site's offset can outweigh it. So the divisor is at
        least three times the rise in the references.
        """
        if self._reading is None or (relabelled := self.rehearsal.relabelled()) is None:
            return torch.zeros_like(self.view.share)
        rise = self._traces(self.view.references.updates[self.view.references.known]).mean()
        fall = (-self._traces(relabelled)).max(_UNTRAINED * rise)
        return ratio(-self._traces(self.view.rows), fall).clamp(0, 1)

    def _traces(self, updates: Tensor) -> Tensor:
        assert self._reading is not None
        return (self._output_rows(updates) * self._reading[1].T).sum(dim=(-1, -2))

    def _output_rows(self, updates: Tensor) -> Tensor:
        assert self._reading is not None and self.view.layout is not None
        return self.view.layout.views(updates)[self._reading[0]].double().cpu()

    @cached_property
    def _reading(self) -> tuple[str, Tensor] | None:
        """The output layer's name, and what turns its rows into mixtures of the classes' means."""
        if self.view.layout is None or self.view.is_projected:
            return None
        if (layer := self.rehearsal.class_means()) is None or len(layer[1]) > _MOST_CLASSES:
            return None
        means = layer[1].double().cpu()
        between = means @ means.T + _SMOOTHING * means.var(dim=0).sum() * torch.eye(len(means))
        return layer[0], torch.linalg.lstsq(between, means, driver="gelsd").solution.T
