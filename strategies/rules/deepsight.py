"""DeepSight (Rieger et al., 2022)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from strategies.rules.base import Context, Rule, Verdict
from strategies.rules.layout import Layout
from strategies.rules.limits import Iterations, Share
from strategies.rules.numerics.arithmetic import clipping_factors, median, norms, ratio
from strategies.rules.numerics.geometry import pairwise_cosines
from strategies.rules.root_data import RootExamples

_NOISES = 3


@dataclass
class DeepSight(Rule):
    """Mark updates that move few classes' outputs, and drop the clusters that have many such.

    Args:
        tau: A cluster is dropped if this share of its updates is marked.
        samples: How many random inputs each of the three tests on noise has.
    """

    tau: Share = 0.33
    samples: Iterations = 200

    needs_root = True  # only to run the model on noise

    def judge(self, updates: Tensor, context: Context) -> Verdict:
        weights, biases = (context.layout or Layout.of({"all": updates[0]})).output_layer(updates)
        # Without a bias, the sums of the rows stand in.
        biases = (weights.sum(dim=2) if biases is None else biases).double().cpu()
        weights = weights.double().cpu()
        moved = (weights.abs().sum(dim=2) + biases.abs()).square()
        energies = ratio(moved, moved.sum(dim=1, keepdim=True))
        threshold = max(0.01, 1 / energies.shape[1]) * energies.amax(dim=1, keepdim=True)
        exceedings = (energies >= threshold).sum(dim=1).double()  # a lone output meets its own
        marked = (exceedings <= median(exceedings) / 2).double()
        views = [
            _apart(torch.cdist(energies, energies)),
            _apart(1 - pairwise_cosines(biases @ biases.T)),
        ]
        if isinstance(context.root, RootExamples):
            found = self._on_noise(updates, context.root, context.require_weights())
            views.append(torch.stack([_apart(torch.cdist(own, own)) for own in found]).mean(dim=0))
        # These distances have many ties, which HDBSCAN breaks by position.
        order = torch.tensor(context.device_ids(updates)).argsort()
        apart, back = _apart(torch.stack(views).mean(dim=0)[order][:, order]), order.argsort()
        together = 1 - apart[back][:, back]
        lengths = norms(updates)
        return Verdict.of(
            (together @ marked < self.tau * together.sum(dim=1)).to(updates.device),
            clipping_factors(lengths, median(lengths)),
            "in a cluster whose updates move few classes' outputs",
        )

    def _on_noise(self, updates: Tensor, root: RootExamples, start: Tensor) -> Tensor:
        """For each kind of noise, update and class, the mean ratio of new to old probability."""

        def logs(weights: Tensor) -> Tensor:
            outputs = root.outputs_on_noise(weights, _NOISES * self.samples)
            return outputs.double().cpu().log_softmax(dim=1).unflatten(0, (_NOISES, -1))

        before = logs(start)
        gains = torch.stack([logs(start + update) - before for update in updates], dim=1)
        return gains.nan_to_num().clamp(max=100).exp().mean(dim=2)


def _apart(distances: Tensor) -> Tensor:
    """0 for two updates in one of HDBSCAN's clusters, and 1 otherwise. An outlier is alone."""
    from sklearn.cluster import HDBSCAN

    alone = 1 - torch.eye(len(distances), dtype=torch.float64)
    if len(distances) < 2:
        return alone
    clustering = HDBSCAN(2, 1, metric="precomputed", allow_single_cluster=True, copy=True)
    even = ((distances + distances.T) / 2).clamp(min=0) * alone
    labels = torch.from_numpy(clustering.fit_predict(even.numpy()))
    return alone * ((labels[:, None] != labels) | (labels < 0))
