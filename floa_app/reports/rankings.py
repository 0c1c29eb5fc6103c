"""Of two classes: the ROC, precision-recall and calibration curves, and the figures' intervals."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from floa_app.reports.contents import Plot
from floa_app.reports.drawing import COLUMN, Drawing, sheet
from floa_app.runs.folder import Line

_RESAMPLES, _GROUPS = 1000, 10


@dataclass(frozen=True)
class Ranking:
    """Test examples in bins, from the likeliest to be positive down."""

    chances: np.ndarray
    negatives: np.ndarray
    positives: np.ndarray

    @classmethod
    def of(cls, errors: Line, positive: int) -> "Ranking | None":
        """From `errors.json`. None unless it has examples of both of two classes."""
        if (
            not (bins := np.array(errors.get("by-probability", []))).size
            or not bins.sum(0)[1:].all()
        ):
            return None
        chances, first, second = bins.T
        return (
            cls(chances[::-1], first[::-1], second[::-1])
            if positive
            else cls(1 - chances, second, first)
        )

    @property
    def share(self) -> float:
        """Of the positive examples, which is the average precision of guessing."""
        return float(self.positives.sum() / (self.positives + self.negatives).sum())

    @cached_property
    def margins(self) -> dict[str, tuple[float, float]]:
        """How far the 95% interval of each figure reaches down and up, by the bootstrap."""
        rng = np.random.default_rng(0)
        counts = self.negatives, self.positives
        drawn = (rng.multinomial(int(own.sum()), own / own.sum(), _RESAMPLES) for own in counts)
        usual, others = _areas(*counts), _areas(*drawn)
        return {
            name: (float(low - usual[name]), float(high - usual[name]))
            for name in usual
            for low, high in [np.quantile(others[name], [0.025, 0.975])]
        }

    def plots(self) -> Iterator[Plot]:
        """The three curves."""
        found, alarms = (np.r_[0, own.cumsum()] for own in (self.positives, self.negatives))
        recall, precision = found / found[-1], found[1:] / (found + alarms)[1:]
        axes = "False positive rate", "True positive rate"
        yield Plot(
            "roc",
            "ROC curve. Guessing lies on the grey line",
            lambda: _curve(alarms / alarms[-1], recall, axes, (0, 1)),
        )
        level = self.share, self.share
        yield Plot(
            "precision-recall",
            "Precision and recall. Guessing lies on the grey line",
            lambda: _curve(recall[1:], precision, ("Recall", "Precision"), level),
        )
        yield Plot(
            "calibration",
            "Calibration. On the grey line, probabilities come true",
            self._calibration,
        )

    def _calibration(self) -> Drawing:
        sizes = self.positives + self.negatives
        groups = np.unique((sizes.cumsum() - sizes) * _GROUPS // sizes.sum(), return_inverse=True)[
            1
        ]
        said, true = (
            np.bincount(groups, own) / np.bincount(groups, sizes)
            for own in (self.chances * sizes, self.positives)
        )
        top = min(1, 1.1 * max(said.max(), true.max()))
        return _curve(
            said, true, ("Predicted probability", "Share that is positive"), (0, top), top, "o-"
        )


def _areas(negatives: np.ndarray, positives: np.ndarray) -> dict[str, np.ndarray]:
    found, alarms = positives.cumsum(axis=-1), negatives.cumsum(axis=-1)
    pairs = (negatives * (found - positives / 2)).sum(axis=-1)
    precise = (positives * found / np.maximum(found + alarms, 1)).sum(axis=-1)
    total = found[..., -1]
    return {"auroc": pairs / (total * alarms[..., -1]), "average-precision": precise / total}


def _curve(
    x: np.ndarray,
    y: np.ndarray,
    titles: tuple[str, str],
    grey: tuple[float, float],
    top: float = 1,
    style: str = "-",
) -> Drawing:
    axes = (figure := sheet(COLUMN, 2.4)).subplots()
    axes.plot((0, top), grey, color="grey", linewidth=0.6)
    axes.plot(x, y, style, clip_on=False)
    axes.set(xlabel=titles[0], ylabel=titles[1], xlim=(0, top), ylim=(0, top))
    return Drawing(figure, [own.lower() for own in titles], list(zip(x, y, strict=True)))
