"""A model's preprocessing as PyTorch modules, so that it can be exported with it."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn

from floa_app.data.decoding import moments_in_files
from floa_app.data.schema import Schema, shown_classes, stand_in_data
from floa_app.data.tables.columns import Column
from floa_app.data.tables.encoding import TableEncoding
from floa_app.finishing.calibration import Calibration
from floa_app.serving.saved import SavedModel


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
        pieces = [(k, own, piece) for k, own in enumerate(columns) for piece in own.pieces]
        flags = [k for k, own in enumerate(columns) if own.flags_missing]
        kinds = [
            numbers,
            [k for k, _ in waves],
            [k for k, *_ in pieces],
            flags,
            [k for k, _ in slots],
        ]
        self._counts = [len(kind) for kind in kinds]
        self.sources = nn.Buffer(torch.tensor([k for kind in kinds for k in kind]))
        self.order = nn.Buffer(self.sources.argsort(stable=True))
        self.mean = _exact([columns[k].mean for k in numbers])
        self.std = _exact([columns[k].std for k in numbers])
        self.periods = _exact([(columns[k].cycles or ())[wave // 2] for k, wave in waves])
        self.leads = _exact([wave % 2 / 4 for _, wave in waves])  # a cosine is a quarter turn ahead
        self.lows = _exact([low for _, _, (low, _) in pieces])
        self.spans = _exact([high - low for _, _, (low, high) in pieces])
        self.heights = _exact([own.height or 1 for _, own, _ in pieces])
        self.positions = _exact([n for _, n in slots])
        centres = [centre for own in columns for centre in own.centres or [0.0] * own.width]
        self.centres = nn.Buffer(torch.tensor(centres))

    def forward(self, rows: Tensor) -> Tensor:
        taken = rows.index_select(1, self.sources)
        ends = list(accumulate(self._counts, initial=0))
        numbers, waves, pieces, flags, slots = (taken[:, a:b] for a, b in pairwise(ends))
        found = []
        if numbers.shape[1]:
            found.append(((numbers - self.mean) / self.std).float())
        if waves.shape[1]:
            turns = waves / self.periods + self.leads
            found.append((2 * math.pi * (turns - turns.floor()).float()).sin())
        if pieces.shape[1]:
            risen = ((pieces - self.lows) / self.spans).float().clamp(0, 1) * self.heights.float()
            found.append(risen.where(~pieces.isnan(), math.nan))  # a runtime may clamp NaN
        if flags.shape[1]:
            found.append(flags.isnan().float())
        if slots.shape[1]:
            found.append(((slots - self.positions).float() == 0).float())
        return (torch.cat(found, dim=1).index_select(1, self.order) - self.centres).nan_to_num(0)


class _Calibrated(nn.Module):
    def __init__(self, module: nn.Module, calibration: Calibration) -> None:
        super().__init__()
        self.module, self._scale = module, calibration.scale
        self.offsets = nn.Buffer(torch.tensor(calibration.offsets or [0.0]))

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self._scale * self.module(inputs) + self.offsets
        return outputs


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


def description(model: SavedModel) -> Schema:
    """An export's `about.json`."""
    if not (threshold := model.finish.threshold):
        return model.about
    positive = shown_classes(model.about)[threshold.positive]
    return {**model.about, "positive-class": positive, "threshold": threshold.value}


def on_raw_inputs(
    model: SavedModel, precision: torch.dtype = torch.float32
) -> tuple[nn.Module, Tensor]:
    """The model behind its preprocessing, and an example. `precision` is that of a table."""
    module, about, calibration = model.network.module, model.about, model.finish.calibration
    module = module if calibration == Calibration() else _Calibrated(module, calibration)
    how, sample = about["preprocessing"], stand_in_data(about).sample(2)[0]
    if not how:
        return module, sample
    if how["kind"] == "fields":  # the exporter goes by `forward`, which takes the dict
        return nn.Sequential(module), sample
    if how["kind"] != "table":
        return nn.Sequential(_Standardised(*moments_in_files(how), sample.ndim - 1), module), sample
    table = TableEncoding.model_validate(how)
    is_regression = not (about["classes"] or about.get("objective"))
    last = [_InOwnUnits(table.targets)] if is_regression else []
    example = torch.zeros(2, len(table.features), dtype=precision)
    return nn.Sequential(_Columns(table.features), module, *last), example
