"""safetensors files with a format version."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from floa_app.support.errors import InputError
from floa_app.support.files import check_version, replacing


def serialised(tensors: Mapping[str, Tensor], version: int, **notes: Any) -> bytes:
    """A safetensors file whose metadata holds its format version and any `notes`."""
    own = {n: tensor.detach().to("cpu", copy=True).contiguous() for n, tensor in tensors.items()}
    # One key, because safetensors writes several in a random order.
    return safetensors.torch.save(own, {"floa": json.dumps({"format-version": version, **notes})})


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor], version: int, durable: bool = False, **notes: Any
) -> None:
    """Write what `serialised` gives, whole or not at all."""
    with replacing(path, durable) as temporary:
        temporary.write_bytes(serialised(tensors, version, **notes))


def read_tensors(path: Path, version: int) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The inverse of `write_tensors`."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            notes = json.loads((file.metadata() or {}).get("floa", "{}"))
            check_version(path, notes, version)
            return {name: file.get_tensor(name) for name in file.keys()}, notes  # noqa: SIM118
    except (OSError, safetensors.SafetensorError, json.JSONDecodeError) as error:
        raise InputError(f"{path} is missing or damaged: {error}") from error
