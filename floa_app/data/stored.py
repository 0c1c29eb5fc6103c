"""The description of its data that an earlier run or model stored."""

import json
from pathlib import Path

import safetensors

from floa_app.data.examples import Data
from floa_app.data.names import listed
from floa_app.data.schema import Schema
from floa_app.settings.specs import TrainingSpec
from floa_app.support.errors import InputError, blame


def model_file_in(path: Path) -> Path:
    """The file that `initial-model` means, which may name a run's folder."""
    return path / "model.safetensors" if path.is_dir() else path


def initial_description(spec: TrainingSpec) -> Schema | None:
    """What `initial-model` was trained on. None without one, or for a file of bare weights."""
    if not spec.initial_model:
        return None
    path = model_file_in(spec.initial_model)
    with blame(f"initial-model {path}"), safetensors.safe_open(path, "pt") as file:
        notes = json.loads((file.metadata() or {}).get("floa", "{}"))
    return notes if "preprocessing" in notes else None


def require_same_classes(data: Data, stored: Schema) -> None:
    """A class is known by its position, which a new or a renamed one shifts."""
    if list(data.classes) != (before := list(stored["classes"])):
        changed = listed(sorted({*data.classes} ^ {*before}))
        cause = f"{changed} came or went" if changed else "their order differs"
        raise InputError(f"the classes are not those of the stored run: {cause}")
