"""A model's preprocessing as PyTorch modules, so that it can be exported with it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from floa_app.data.decoding import moments_in_files
from floa_app.data.schema import Schema, stand_in_data


class _Standardised(nn.Module):
    def __init__(self, mean: list[float], std: list[float], dimensions: int) -> None:
        super().__init__()
        self.mean, self.std = (
            nn.Buffer(torch.tensor(v).view(-1, *[1] * (dimensions - 1))) for v in (mean, std)
        )

    def forward(self, inputs: Tensor) -> Tensor:
        return (inputs - self.mean) / self.std


class _Columns(nn.Module):
    """From a number for each column: its value, its date's days, or its category's position."""

    def __init__(self, columns: Sequence[Mapping[str, Any]], precision: torch.dtype) -> None:
        super().__init__()
        self._columns = columns
        # Buffers, since ONNX would round a plain number to float32.
        self.mean, self.std = (
            nn.Buffer(torch.tensor([own[key] for own in columns], dtype=precision))
            for key in ("mean", "std")
        )
        periods = [period for own in columns for period in own.get("cycles", ())]
        self.periods = nn.Buffer(torch.tensor([*periods, 1], dtype=precision))

    def forward(self, rows: Tensor) -> Tensor:
        pieces, standardised, cycle = [], ((rows - self.mean) / self.std).float(), 0
        for k, column in enumerate(self._columns):
            values = rows[:, k : k + 1]
            if "categories" in column:
                pieces.append((values.float() == torch.arange(len(column["categories"]))).float())
                continue
            pieces.append(standardised[:, k : k + 1])
            for _ in column.get("cycles", ()):
                turns, cycle = values / self.periods[cycle], cycle + 1
                phase = 2 * math.pi * (turns - turns.floor()).float()
                pieces += [phase.sin(), phase.cos()]
        return torch.cat(pieces, dim=1).nan_to_num(0)


def on_raw_inputs(
    module: nn.Module, about: Schema, precision: torch.dtype = torch.float32
) -> tuple[nn.Module, Tensor]:
    """The model behind its preprocessing, and an example. `precision` is that of a table."""
    how, sample = about["preprocessing"], stand_in_data(about).sample(2)[0]
    if not how:
        return module, sample
    if how["kind"] == "fields":  # the exporter goes by `forward`, which takes the dict
        return nn.Sequential(module), sample
    if how["kind"] != "table":
        return nn.Sequential(_Standardised(*moments_in_files(how), sample.ndim - 1), module), sample
    layers = [_Columns(how["features"], precision), module]
    if not about["classes"]:  # back to the targets' own units
        targets = how["targets"]
        layers.append(
            _Standardised(
                [-t["mean"] / t["std"] for t in targets], [1 / t["std"] for t in targets], 1
            )
        )
    return nn.Sequential(*layers), torch.zeros(2, len(how["features"]), dtype=precision)
