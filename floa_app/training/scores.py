"""Figures of a model's outputs, as scikit-learn defines them.

They are not scikit-learn's own: a small node lacks it, and it takes ten times as long in each
evaluation. The tests compare the two.
"""

import math
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from floa_app.training.survival import survival_scores

_BINS = 10


class Threshold(NamedTuple):
    """Of two classes, the `positive` one is predicted where its probability is above `value`."""

    positive: int
    value: float


def predicted_classes(outputs: Tensor, threshold: Threshold | None = None) -> Tensor:
    """The largest output's class, unless a threshold decides. A lone one is class 1's logit."""
    if threshold:
        is_above = torch.from_numpy(probabilities(outputs)[:, threshold.positive] > threshold.value)
        return torch.where(is_above, threshold.positive, 1 - threshold.positive).to(outputs.device)
    outputs = outputs.reshape(len(outputs), -1)
    return outputs.argmax(dim=1) if outputs.shape[1] > 1 else (outputs[:, 0] > 0).long()


def probabilities(outputs: Tensor) -> np.ndarray:
    """In float64, where confident ones do not all round to 1."""
    logits = outputs.reshape(len(outputs), -1).cpu().double()
    logits = logits if logits.shape[1] > 1 else torch.cat([0 * logits, logits], dim=1)
    return logits.softmax(dim=1).numpy()


def class_scores(
    outputs: Tensor,
    targets: Tensor,
    num_classes: int,
    positive: int = 1,
    threshold: Threshold | None = None,
) -> dict[str, Any]:
    """Of two classes, the figures speak of the `positive` one. Of more, they are means over all.

    The calibration error is then that of the likeliest class's probability.
    """
    predicted, actual = predicted_classes(outputs, threshold).cpu().numpy(), targets.cpu().numpy()
    right, total, said = (
        np.bincount(own, minlength=num_classes)[:num_classes].tolist()
        for own in (actual[predicted == actual], actual, predicted)
    )
    counted = [positive] if num_classes == 2 else range(num_classes)
    chances = probabilities(outputs)
    ranked = [c for c in counted if 0 < total[c] < len(actual) and c < chances.shape[1]]
    rankings = [_ranking(chances[:, c], actual == c) for c in ranked]
    meant = np.full(len(actual), positive) if num_classes == 2 else chances.argmax(axis=1)
    return {
        "accuracy": 100 * sum(right) / len(actual),
        "class-accuracy": [
            round(100 * r / t, 2) if t else None for r, t in zip(right, total, strict=True)
        ],
        "auroc": _mean([auroc for auroc, _ in rankings]),
        "f1": _mean([2 * right[c] / both for c in counted if (both := total[c] + said[c])]),
        "average-precision": _mean([precision for _, precision in rankings]),
        "calibration-error": _miscalibration(
            chances[np.arange(len(meant)), meant], actual == meant
        ),
    }


def r_squared(outputs: Tensor, targets: Tensor) -> float:
    """The mean over the targets of 1 - squared error / variance."""
    wanted = targets.double().reshape(len(targets), -1)
    error = (outputs.double().reshape(wanted.shape) - wanted).square().mean(dim=0)
    return float((1 - error / wanted.var(dim=0, correction=0)).mean())


def label_scores(outputs: Tensor, targets: Tensor) -> dict[str, Any]:
    """Several yes-or-no labels. Each figure is a mean over them; a mask's pixels count as one."""
    width = targets.shape[1] if targets.ndim > 1 else 1
    logits, actual = (
        own.reshape(len(own), width, -1).transpose(0, 1).flatten(1) for own in (outputs, targets)
    )
    each = [class_scores(own, wanted.long(), 2) for own, wanted in zip(logits, actual, strict=True)]
    keys = ("accuracy", "auroc", "f1")
    return {key: _mean([own[key] for own in each if own[key] is not None]) for key in keys}


def mask_scores(outputs: Tensor, targets: Tensor) -> dict[str, Any]:
    """Over the pixels, less those with a number that is no class, as `ignore_index` has."""
    if outputs.numel() == targets.numel():  # a lone logit
        outputs = torch.stack([0 * outputs, outputs], dim=1).reshape(len(outputs), 2, -1)
    count = outputs.shape[1]
    predicted, actual = outputs.argmax(dim=1).flatten().cpu(), targets.flatten().cpu()
    known = (actual >= 0) & (actual < count)
    right, total, said = (
        torch.bincount(own, minlength=count).tolist()
        for own in (actual[predicted == actual], actual[known], predicted[known])
    )
    overlaps = [r / (t + s - r) for r, t, s in zip(right, total, said, strict=True) if t + s]
    return {"accuracy": 100 * sum(right) / max(1, sum(total)), "iou": _mean(overlaps)}


def word_scores(outputs: Tensor, targets: Tensor) -> dict[str, Any]:
    """`outputs` has each text's summed loss and its number of tokens."""
    total, count = outputs.double().sum(dim=0)
    return {"perplexity": float((total / count).exp())}


BY_OBJECTIVE = {
    "labels": label_scores,
    "mask": mask_scores,
    "next-word": word_scores,
    "survival": survival_scores,
}


def _ranking(chances: np.ndarray, members: np.ndarray) -> tuple[float, float]:
    """AUROC, in which a tie counts half, and the average precision."""
    if np.isnan(chances).any():
        return math.nan, math.nan
    own, others = np.sort(chances[members]), np.sort(chances[~members])
    below, up_to = np.searchsorted(others, own, "left"), np.searchsorted(others, own, "right")
    found = len(own) - np.searchsorted(own, own)
    precisions = found / (found + len(others) - below)
    return float((below + up_to).sum() / (2 * len(own) * len(others))), float(precisions.mean())


def _miscalibration(chances: np.ndarray, came_true: np.ndarray) -> float:
    """The mean gap between probability and frequency, in ten bins of equal width."""
    if np.isnan(chances).any():
        return math.nan
    bins = (chances * _BINS).astype(int).clip(max=_BINS - 1)
    return float(np.abs(np.bincount(bins, chances - came_true)).sum() / len(chances))


def _mean(values: list[float]) -> float | None:
    return fmean(values) if values else None
