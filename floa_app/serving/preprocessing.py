"""A model's preprocessing as PyTorch modules, so that it can be exported with it."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from floa_app.data.decoding import moments_in_files
from floa_app.data.examples import OWN_LOSS
from floa_app.data.schema import Schema, stand_in_data
from floa_app.data.tables.columns import Column
from floa_app.data.tables.encoding import TableEncoding


class _Standardised(nn.Module):
    def __init__(self, mean: list[float], std: list[float], dimensions: int) -> None:
        super().__init__()
        self.mean, self.std = (
            nn.Buffer(torch.tensor(v).view(-1, *[1] * (dimensions - 1))) for v in (mean, std)
        )

    def forward(self, inputs: Tensor) -> Tensor:
        return (inputs - self.mean) / self.std


class _Columns(nn.Module):
    """From a number for each column: its value, its date's days, or its category's position.

    It works in float64, as `floa predict` does, and takes rows of either precision.
    """

    def __init__(self, columns: Sequence[Column]) -> None:
        super().__init__()
        numbers = [k for k, own in enumerate(columns) if own.categories is None]
        waves = [(k, wave) for k, own in enumerate(columns) for wave in own.used_waves]
        slots = [(k, n) for k, own in enumerate(columns) for n in range(len(own.categories or ()))]
        sources = [*numbers, *(k for k, _ in waves), *(k for k, _ in slots)]
        self._ends = len(numbers), len(numbers) + len(waves), len(sources)
        self.sources = nn.Buffer(torch.tensor(sources))
        self.order = nn.Buffer(torch.tensor(sources).argsort(stable=True))
        self.mean = _exact([columns[k].mean for k in numbers])
        self.std = _exact([columns[k].std for k in numbers])
        self.periods = _exact([(columns[k].cycles or ())[wave // 2] for k, wave in waves])
        self.leads = _exact([wave % 2 / 4 for _, wave in waves])  # a cosine is a quarter turn ahead
        self.positions = _exact([n for _, n in slots])

    def forward(self, rows: Tensor) -> Tensor:
        taken, (numbers, waves, slots) = rows.index_select(1, self.sources), self._ends
        pieces = []
        if numbers:
            pieces.append(((taken[:, :numbers] - self.mean) / self.std).float())
        if waves > numbers:
            turns = taken[:, numbers:waves] / self.periods + self.leads
            pieces.append((2 * math.pi * (turns - turns.floor()).float()).sin())
        if slots > waves:
            pieces.append(((taken[:, waves:] - self.positions).float() == 0).float())
        return torch.cat(pieces, dim=1).nan_to_num(0).index_select(1, self.order)


class _InOwnUnits(nn.Module):
    """A regression's outputs as float64. In float32 the numbers near 1.7e9 are 128 apart."""

    def __init__(self, targets: Sequence[Column]) -> None:
        super().__init__()
        self.mean = _exact([own.mean for own in targets])
        self.std = _exact([own.std for own in targets])

    def forward(self, outputs: Tensor) -> Tensor:
        return outputs.double() * self.std + self.mean


def _exact(values: Sequence[float]) -> Tensor:
    """A buffer, since ONNX would round a plain number to float32."""
    return nn.Buffer(torch.tensor(values, dtype=torch.float64))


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
    table = TableEncoding.model_validate(how)
    is_regression = not about["classes"] and about.get("objective") != OWN_LOSS
    last = [_InOwnUnits(table.targets)] if is_regression else []
    example = torch.zeros(2, len(table.features), dtype=precision)
    return nn.Sequential(_Columns(table.features), module, *last), example
