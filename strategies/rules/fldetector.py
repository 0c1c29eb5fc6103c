"""FLDetector (Zhang, Cao, Jia and Gong, 2022)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from strategies.rules.base import Context, Verdict
from strategies.rules.limits import Count
from strategies.rules.memory import Remembering
from strategies.rules.numerics.arithmetic import norm, ratio
from strategies.rules.numerics.kernels import gram

_REFERENCE_SETS = 20


@dataclass
class FLDetector(Remembering):
    """Drop devices whose updates keep differing from what their last one predicts.

    Args:
        window: How many rounds its prediction and a device's suspicion look back.
    """

    window: Count = 10

    def judge(self, updates: Tensor, context: Context) -> Verdict:
        weights = torch.zeros_like(updates[0]) if context.weights is None else context.weights
        devices = context.device_ids(updates)
        past = self.recall("weights", updates.new_zeros(0, updates.shape[1]))
        steps = self.recall("steps", past)
        known = [k for k, device in enumerate(devices) if f"last/{device}" in self.memory]
        kept = updates.new_ones(len(updates), dtype=torch.bool)
        if known and len(past) > 1:
            last = torch.stack([self.recall(f"last/{devices[k]}", weights) for k in known])
            # A step runs against the gradient, hence the signs.
            drift = hessian_times(past.diff(dim=0), -steps.diff(dim=0), weights - last[:, 0])
            errors = torch.stack([norm(e) for e in last[:, 1] - drift - updates[known]])
            # The paper divides by the sum; the mean stays comparable when participation varies.
            scores = zip(known, ratio(errors, errors.mean()), strict=True)
            suspicion = torch.stack([self._suspicion(devices[k], score) for k, score in scores])
            if len(past) > self.window:
                kept[known] = ~upper_cluster(suspicion.cpu(), context.generator).to(kept.device)
        verdict = Verdict.of(kept, refusal="inconsistent with its earlier updates")
        for device, update in zip(devices, updates, strict=True):
            self.memory[f"last/{device}"] = torch.stack([weights, update])
        self.memory["weights"] = torch.cat([past[-self.window :], weights[None]])
        step = context.sized(verdict).combine(updates)
        self.memory["steps"] = torch.cat([steps[-self.window :], step[None]])
        return verdict

    def _suspicion(self, device: int, score: Tensor) -> Tensor:
        recent = torch.cat([self.recall(f"scores/{device}", score.new_zeros(0)), score[None]])
        self.memory[f"scores/{device}"] = recent[-self.window :]
        return recent[-self.window :].mean()


def hessian_times(moves: Tensor, changes: Tensor, vectors: Tensor) -> Tensor:
    """L-BFGS's Hessian, in its compact form, times each row of `vectors`.

    Rows of `moves` are differences of weights, and rows of `changes` those of gradients.
    """
    pairs = len(moves)
    basis = torch.cat([moves, changes])
    products = gram(torch.cat([basis, vectors]))
    between, curvature = products[:pairs, :pairs], products[:pairs, pairs : 2 * pairs]
    sigma = ratio(curvature[-1, -1], between[-1, -1])
    lower = curvature.tril(-1)
    middle = torch.cat(
        [torch.cat([sigma * between, lower], 1), torch.cat([lower.T, -curvature.diag().diag()], 1)]
    )
    factors = torch.cat([sigma.expand(pairs), sigma.new_ones(pairs)])[:, None]
    solved = factors * (torch.linalg.pinv(middle) @ (factors * products[: 2 * pairs, 2 * pairs :]))
    return sigma.to(vectors) * vectors - solved.T.to(vectors) @ basis


def upper_cluster(scores: Tensor, generator: torch.Generator) -> Tensor:
    """The higher of two clusters, if the gap statistic finds more than one."""
    nobody = torch.zeros_like(scores, dtype=torch.bool)
    if len(scores) < 3 or scores.max() - scores.min() <= 1e-6 * scores.max():
        return nobody
    gain, threshold = _two_means(scores[None])
    uniform = torch.rand(_REFERENCE_SETS, len(scores), generator=generator, dtype=torch.float64)
    by_chance = _two_means(uniform)[0]
    margin = by_chance.std() * (1 + 1 / _REFERENCE_SETS) ** 0.5
    return scores > threshold if gain > by_chance.mean() + margin else nobody


def _two_means(values: Tensor) -> tuple[Tensor, Tensor]:
    """For each row: the log of how much the best cut shrinks its scatter, and where it lies."""
    ordered = values.sort(dim=1).values
    centred, count = ordered - ordered.mean(dim=1, keepdim=True), values.shape[1]
    sizes = torch.arange(1, count)
    explained, cut = (centred.cumsum(1)[:, :-1].square() * count / (sizes * (count - sizes))).max(1)
    total = centred.square().sum(dim=1)
    return (total / (total - explained).clamp(min=0)).log(), ordered.gather(1, cut[:, None])[:, 0]
