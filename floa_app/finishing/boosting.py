"""Mend a table model's linear part on one site's rows, a column at a time.

Each step takes the column that lowers the loss most (Bühlmann and Yu, 2003). Gradient descent
would move all columns, and a site's few rows cannot tell them apart.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from floa_app.training.recipe import Loss

_SHRINKAGE = 0.5
_RIDGE = 1.0
_WIDEST = 64  # a column with more inputs counts as several


def boosted(
    inputs: Tensor, outputs: Tensor, targets: Tensor, loss: Loss, widths: Sequence[int]
) -> Iterator[tuple[Tensor, Tensor]]:
    """After each step, without end, what to add to the linear part's weight and to its bias.

    `outputs` are the model's before, and `widths` has each column's number of inputs.
    """
    means = inputs.mean(dim=0)
    inputs = inputs - means
    weight, bias = inputs.new_zeros(outputs.shape[1], len(means)), 0 * outputs[0]
    probe = torch.randn(outputs.shape, generator=torch.Generator().manual_seed(0)).to(outputs)
    usual = (_curvature(loss, outputs, targets, probe) / probe.square().sum()).clamp(min=1e-6)
    blocks = [(own, _inverses(inputs[:, own], usual)) for own in _columns(widths, inputs.device)]
    while True:
        slopes = _slopes(loss, outputs.detach().requires_grad_(), targets).detach()
        taken, change = _best_column(-inputs.T @ slopes, blocks)
        shift = -slopes.mean(dim=0) / usual
        move = inputs[:, taken] @ change + shift
        bend = _curvature(loss, outputs, targets, move) + _RIDGE * change.square().sum()
        length = _SHRINKAGE * (-(slopes * move).sum() / bend.clamp(min=1e-12)).clamp(0, 2)
        outputs, bias = outputs + length * move, bias + length * shift
        weight = weight.index_add(1, taken, length * change.T)
        yield weight, bias - weight @ means


def _columns(widths: Sequence[int], device: torch.device) -> list[Tensor]:
    """For each width, the inputs' positions: a row for each column that is so wide."""
    alike = defaultdict(list)
    for column in torch.arange(sum(widths), device=device).split(list(widths)):
        for part in column.split(_WIDEST):
            alike[len(part)].append(part)
    return [torch.stack(own) for own in alike.values()]


def _inverses(inputs: Tensor, curvature: Tensor) -> Tensor:
    """Of each column's Hessian, from `(rows, columns, width)` inputs."""
    products = torch.einsum("rca,rcb->cab", inputs, inputs).double()
    ridge = _RIDGE * torch.eye(inputs.shape[2], device=inputs.device)
    return torch.linalg.inv(curvature * products + ridge).float()


def _best_column(pulls: Tensor, blocks: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """The positions of the column whose Newton step gains most, and that step."""
    found = []
    for positions, inverses in blocks:
        changes = inverses @ pulls[positions]
        gain, best = (changes * pulls[positions]).sum(dim=(1, 2)).max(dim=0)
        found.append((float(gain), positions[best], changes[best]))
    return max(found, key=lambda own: own[0])[1:]


def _slopes(loss: Loss, outputs: Tensor, targets: Tensor) -> Tensor:
    with torch.enable_grad():
        total = len(targets) * loss(outputs, targets)
        return torch.autograd.grad(total, outputs, create_graph=True)[0]


def _curvature(loss: Loss, outputs: Tensor, targets: Tensor, move: Tensor) -> Tensor:
    """The second derivative of the summed loss as the outputs go along `move`."""
    slopes = _slopes(loss, outputs := outputs.detach().requires_grad_(), targets)
    return (torch.autograd.grad(slopes, outputs, move)[0] * move).sum()
