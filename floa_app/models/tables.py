"""The models for tables. Their inputs come centred from `data/tables/shaping.py`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

_QUIET_START = 0.3  # times the usual size of the last layer's first weights


class Tabular(nn.Module):
    """A linear part beside one hidden layer, so that the layer learns only what that cannot."""

    def __init__(self, inputs: int, outputs: int, hidden_size: int) -> None:
        super().__init__()
        self.direct = nn.Linear(inputs, outputs, bias=False)
        self.hidden = nn.Linear(inputs, hidden_size)
        self.output = nn.Linear(hidden_size, outputs)

    def forward(self, rows: Tensor) -> Tensor:
        rows = rows.flatten(1)
        outputs: Tensor = self.direct(rows) + self.output(self.hidden(rows).relu())
        return outputs


class Linear(nn.Linear):
    """One dense layer, for inputs of any shape."""

    def forward(self, rows: Tensor) -> Tensor:
        return super().forward(rows.flatten(1))


@torch.no_grad()
def tabular(
    input_shape: Sequence[int],
    num_classes: int,
    hidden_size: int = 64,
    base_rates: Sequence[float] = (),
) -> nn.Module:
    """A linear part and a hidden layer, on a table's numbers cut into pieces at their quantiles."""
    model = Tabular(math.prod(input_shape), num_classes, hidden_size)
    model.direct.weight.zero_()
    model.output.weight.mul_(_QUIET_START)
    _start_at(model.output.bias, base_rates)
    return model


@torch.no_grad()
def linear(
    input_shape: Sequence[int], num_classes: int, base_rates: Sequence[float] = ()
) -> nn.Module:
    """A linear regression, a logistic regression or Cox's model."""
    model = Linear(math.prod(input_shape), num_classes)
    model.weight.mul_(_QUIET_START)  # not 0, with which no upload correlates
    _start_at(model.bias, base_rates)
    return model


def linear_part(module: nn.Module) -> tuple[str, str] | None:
    """The names of the weight and the bias by which such a model is linear in its inputs."""
    names = {Tabular: ("direct.weight", "output.bias"), Linear: ("weight", "bias")}
    return names.get(type(module))


def _start_at(bias: Tensor, base_rates: Sequence[float]) -> None:
    """Without this, a rare class's first rounds would go on learning that it is rare."""
    bias.zero_()
    if base_rates:
        logits = torch.tensor(base_rates, device=bias.device).log()
        bias.copy_(logits - logits.mean())
