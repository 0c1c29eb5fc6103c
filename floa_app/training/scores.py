"""Figures of a model's outputs, as scikit-learn defines them.

They are not scikit-learn's own: a small node lacks it, and it takes ten times as long in each
evaluation. The tests compare the two.
"""

import math
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor


def predicted_classes(outputs: Tensor) -> Tensor:
    """The largest output's class; a lone output is the logit of class 1."""
    outputs = outputs.reshape(len(outputs), -1)
    return outputs.argmax(dim=1) if outputs.shape[1] > 1 else (outputs[:, 0] > 0).long()


def probabilities(outputs: Tensor) -> np.ndarray:
    """In float64, where confident ones do not all round to 1."""
    logits = outputs.reshape(len(outputs), -1).cpu().double()
    logits = logits if logits.shape[1] > 1 else torch.cat([0 * logits, logits], dim=1)
    return logits.softmax(dim=1).numpy()


def class_scores(
    outputs: Tensor, targets: Tensor, num_classes: int, positive: int = 1
) -> dict[str, Any]:
    """Of two classes, AUROC and F1 are the `positive` one's. Of more, they are means over all."""
    predicted, actual = predicted_classes(outputs).cpu().numpy(), targets.cpu().numpy()
    right, total, said = (
        np.bincount(own, minlength=num_classes)[:num_classes].tolist()
        for own in (actual[predicted == actual], actual, predicted)
    )
    counted = [positive] if num_classes == 2 else range(num_classes)
    chances = probabilities(outputs)
    ranked = [c for c in counted if 0 < total[c] < len(actual) and c < chances.shape[1]]
    return {
        "accuracy": 100 * sum(right) / len(actual),
        "class-accuracy": [
            round(100 * r / t, 2) if t else None for r, t in zip(right, total, strict=True)
        ],
        "auroc": _mean([_auroc(chances[:, c], actual == c) for c in ranked]),
        "f1": _mean([2 * right[c] / both for c in counted if (both := total[c] + said[c])]),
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


BY_OBJECTIVE = {"labels": label_scores, "mask": mask_scores, "next-word": word_scores}


def _auroc(chances: np.ndarray, members: np.ndarray) -> float:
    """How often a member ranks above another example. A tie counts half."""
    if np.isnan(chances).any():
        return math.nan
    own, others = np.sort(chances[members]), np.sort(chances[~members])
    below = np.searchsorted(others, own, "left") + np.searchsorted(others, own, "right")
    return float(below.sum() / (2 * len(own) * len(others)))


def _mean(values: list[float]) -> float | None:
    return fmean(values) if values else None
