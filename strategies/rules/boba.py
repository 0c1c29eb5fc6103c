"""BOBA (Bao, Wu and He, arXiv 2208.12932)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from strategies.rules.base import Context, Outcome, Tolerant, Verdict
from strategies.rules.numerics.arithmetic import indicator, weighted_sum
from strategies.rules.numerics.kernels import gram

_MOST_CLASSES = 100
_MOST_REFITS = 50


@dataclass
class BOBA(Tolerant):
    """Fit a subspace to the updates; average the projections that are mixtures of the classes.

    Args:
        p_min: The most negative share of a class that an admitted mixture may have.
    """

    p_min: float = -0.5

    needs_root = True

    def aggregate(self, updates: Tensor, context: Context) -> Outcome:
        count, keep = len(updates), len(updates) - self.f
        references = context.require_root().references(_MOST_CLASSES)
        points = _coordinates(torch.cat([updates, references.updates[references.known]]))
        devices, classes = points[:count], points[count:]
        rank = len(classes) - 1

        # Stage 1: from the classes' subspace, refit to the n − f nearest updates until settled.
        centre, basis = _fit(classes, rank)
        nearest = torch.empty(0)
        for _ in range(_MOST_REFITS):
            offsets = devices - centre
            before, nearest = (
                nearest,
                (offsets - offsets @ basis.T @ basis).norm(dim=1).argsort()[:keep].sort().values,
            )
            if nearest.tolist() == before.tolist():
                break
            centre, basis = _fit(devices[nearest], rank)

        # Stage 2: read each projection as a distribution over the classes.
        codes, corners = (devices - centre) @ basis.T, (classes - centre) @ basis.T
        size = corners.norm() + 1e-300
        simplex, targets = (
            torch.nn.functional.pad(c / size, (0, 1), value=1) for c in (corners, codes)
        )
        lowest = (targets @ torch.linalg.pinv(simplex)).amin(dim=1)
        kept = lowest >= lowest.topk(keep).values[-1].clamp(max=self.p_min)

        # The mean projection lies in the affine hull of the updates that gave the subspace.
        spokes = torch.linalg.pinv(devices[nearest] - centre, rtol=1e-6)
        factors = codes[kept].mean(dim=0) @ basis @ spokes
        coefficients = indicator(nearest, devices)
        coefficients[nearest] = factors + (1 - factors.sum()) / keep
        verdict = Verdict.of(kept.to(updates.device), refusal="no mixture of the root's classes")
        return Outcome(weighted_sum(coefficients, updates), verdict)


def _coordinates(vectors: Tensor) -> Tensor:
    """Short vectors with the same inner products."""
    values, directions = torch.linalg.eigh(gram(vectors).cpu())
    return directions * values.clamp(min=0).sqrt()


def _fit(points: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """The mean of the points, and up to `rank` main directions about it."""
    centre = points.mean(dim=0)
    _, spread, directions = torch.linalg.svd(points - centre, full_matrices=False)
    return centre, directions[spread > 1e-6 * points.norm()][:rank]
