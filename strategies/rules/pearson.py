"""Weights by Pearson's correlation, as the paper on unreliable clients ran them."""

import torch
from torch import Tensor

from strategies.rules.base import Context, Rule, Verdict
from strategies.rules.numerics.arithmetic import cosines


class Pearson(Rule):
    """Weigh each model by the absolute value of its correlation with the global model."""

    def judge(self, updates: Tensor, context: Context) -> Verdict:
        weights = context.require_weights()
        centred = weights - weights.mean()
        # Centring is linear, so each model is centred without being built in full first.
        models = ((centred + update - update.mean())[None] for update in updates)
        correlations = torch.cat([cosines(model, centred) for model in models])
        return Verdict.of(correlations.abs(), refusal="uncorrelated with the global model")
