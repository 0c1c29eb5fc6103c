"""`floa export`: a run's model with its preprocessing, for plain PyTorch."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from floa_app.assembly.plugins import make_own_code_importable
from floa_app.assembly.problem import load_task, problem_for
from floa_app.data.schema import stand_in_data
from floa_app.errors import InputError, blame
from floa_app.files import read_tensors
from floa_app.runs.folder import FORMAT_VERSION, RunFolder
from floa_app.settings.model import validate
from floa_app.settings.reading import read_toml


class _Standardised(nn.Module):
    def __init__(self, mean: list[float], std: list[float], dimensions: int) -> None:
        super().__init__()
        self.mean, self.std = (
            nn.Buffer(torch.tensor(v).view(-1, *[1] * (dimensions - 1))) for v in (mean, std)
        )

    def forward(self, inputs: Tensor) -> Tensor:
        return (inputs - self.mean) / self.std


class _Columns(nn.Module):
    def __init__(self, columns: list[dict[str, Any]]) -> None:
        super().__init__()
        self._columns = columns

    def forward(self, rows: Tensor) -> Tensor:
        pieces = []
        for values, column in zip(rows.split(1, dim=1), self._columns, strict=True):
            if "categories" in column:
                pieces.append((values == torch.arange(len(column["categories"]))).float())
            else:
                pieces.append(((values - column["mean"]) / column["std"]).nan_to_num(0))
        return torch.cat(pieces, dim=1)


def _wrapped(
    module: nn.Module, about: Mapping[str, Any], sample: Tensor
) -> tuple[nn.Module, Tensor]:
    """The model on raw inputs, and an example of them."""
    how = about["preprocessing"]
    if not how:
        return module, sample
    if how["kind"] != "table":
        return nn.Sequential(
            _Standardised(how["mean"], how["std"], sample.ndim - 1), module
        ), sample
    layers = [_Columns(how["features"]), module]
    if not about["classes"]:  # back to the targets' own units
        targets = how["targets"]
        layers.append(
            _Standardised(
                [-t["mean"] / t["std"] for t in targets], [1 / t["std"] for t in targets], 1
            )
        )
    return nn.Sequential(*layers), torch.zeros(len(sample), len(how["features"]))


def export(folder: RunFolder, file: Path) -> None:
    if file.exists():
        raise InputError(f"{file} already exists")
    state, about = read_tensors(folder.path / "model.safetensors", FORMAT_VERSION)
    settings = validate(read_toml(folder.path / "settings.toml")).changed(initial_model="")
    make_own_code_importable(settings.include)
    data, task = stand_in_data(about), load_task(settings) if settings.task else None
    module = problem_for(settings, data, torch.device("cpu"), task).network.module
    with blame(f"cannot export {folder.path}"):
        module.load_state_dict(state)
        whole, example = _wrapped(module, about, data.sample(2)[0])
        shapes = ({0: torch.export.Dim.AUTO},)
        program = torch.export.export(whole.eval(), (example,), dynamic_shapes=shapes)
        torch.export.save(program, file, extra_files={"about.json": json.dumps(about)})
