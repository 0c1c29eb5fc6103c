"""Make probabilities match frequencies, and choose the probability at which to say yes."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

_PRIOR = 1.0  # the deviation of each fitted number, which keeps it finite on separable rows
_FEWEST_OTHERS = 5
_MOST_OFFSETS = 20
_RARE = 0.2


@dataclass(frozen=True)
class Calibration:
    """The logits times `scale`, plus an offset for each class: Platt's scaling, for any number."""

    scale: float = 1.0
    offsets: tuple[float, ...] = ()

    def __call__(self, outputs: Tensor) -> Tensor:
        if self == Calibration():
            return outputs
        return self.scale * outputs + outputs.new_tensor(self.offsets or 0.0)

    @classmethod
    def fitted(cls, outputs: Tensor, targets: Tensor) -> "Calibration":
        """None at all, unless it beats that by more than chance would (Schwarz's criterion).

        A fit on few rows would make a calibrated model worse.
        """
        from scipy.optimize import minimize

        if (
            outputs.ndim != 2
            or outputs.shape[1] < 2
            or outside_the_commonest(targets) < _FEWEST_OTHERS
        ):
            return cls()
        logits, targets = outputs.cpu().double(), targets.cpu()
        offsets = logits.shape[1] if logits.shape[1] <= _MOST_OFFSETS else 0

        def loss_and_slopes(numbers: np.ndarray) -> tuple[float, np.ndarray]:
            with torch.enable_grad():
                own = torch.from_numpy(numbers).requires_grad_()
                changed = own[0].exp() * logits + (own[1:] if offsets else 0)
                loss = cross_entropy(changed, targets, reduction="sum")
                loss = loss + (own / _PRIOR).square().sum() / 2
                return loss.item(), torch.autograd.grad(loss, own)[0].numpy()

        start = np.zeros(1 + offsets)
        found = minimize(loss_and_slopes, start, jac=True, method="L-BFGS-B")
        if not loss_and_slopes(start)[0] - found.fun > max(1, offsets) * math.log(len(logits)) / 2:
            return cls()
        return cls(math.exp(found.x[0]), tuple(found.x[1:].tolist()))


def outside_the_commonest(classes: Tensor) -> int:
    """How many rows are not of the commonest class. Without any, no loss says much."""
    return len(classes) - int(torch.bincount(classes, minlength=1).max())


def threshold_for(chances: np.ndarray) -> float:
    """From calibrated probabilities of the positive class: 0.5, unless that class is rare.

    At 0.5 a rare class would hardly ever be predicted. The threshold with the best F1 is half of
    that F1 (Lipton et al., 2014), which is worked out from the probabilities: the few positives
    themselves would give a noisy one. Rows among which not one positive is expected say nothing of
    that F1, and would give a threshold near 0.
    """
    if not 1 <= chances.sum() < _RARE * len(chances):
        return 0.5
    found = np.sort(chances)[::-1].cumsum()
    return float(f"{(found / (np.arange(1, len(found) + 1) + found[-1])).max():.3g}")
