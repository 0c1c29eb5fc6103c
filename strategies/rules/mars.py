"""MARS (Wan et al., 2025)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from strategies.rules.base import Context, Rule, Verdict
from strategies.rules.limits import NonNegative, Share

_ITERATIONS = 100


@dataclass
class MARS(Rule):
    """Split the models in two by their most sensitive neurons, and keep the calmer part.

    Args:
        share: The share of each layer's neurons that count, from the most sensitive down.
        epsilon: If the two parts lie closer than this, all updates are kept.
    """

    share: Share = 0.05
    epsilon: NonNegative = 0.03

    def judge(self, updates: Tensor, context: Context) -> Verdict:
        energies = torch.stack([self._energies(update, context) for update in updates])
        # Between sorted samples, the Wasserstein distance is the mean absolute difference.
        totals = energies.sum(dim=1)
        centres = energies[[int(totals.argmin()), int(totals.argmax())]]
        calm = torch.ones(len(updates), dtype=torch.bool)
        for _ in range(_ITERATIONS):
            to_calm, to_other = (energies - centres[:, None]).abs().mean(dim=2)
            if torch.equal(calm, calm := to_calm <= to_other) or calm.all() or not calm.any():
                break
            centres = torch.stack([energies[calm].mean(dim=0), energies[~calm].mean(dim=0)])
        if (centres[0] - centres[1]).abs().mean() < self.epsilon:
            calm[:] = True
        return Verdict.of(calm.to(updates.device), refusal="its neurons have more backdoor energy")

    def _energies(self, update: Tensor, context: Context) -> Tensor:
        """The largest Lipschitz constants among each layer's neurons, all sorted together."""
        model = (update if context.weights is None else update + context.weights).double()
        tensors = context.layout.views(model).values() if context.layout else []
        found = []
        for layer in [tensor for tensor in tensors if tensor.ndim > 1] or [model[None]]:
            # A channel's kernel is a matrix of inputs by taps.
            own = layer.norm(dim=1) if layer.ndim == 2 else _spectral(layer.flatten(2))
            found.append(own.topk(math.ceil(self.share * len(own))).values)
        return torch.cat(found).sort().values.cpu()


def _spectral(matrices: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.matrix_norm(matrices, 2)
    return norms
