"""`.npz` files of `inputs` and `targets`, which the model takes as they are."""

import zipfile
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from floa_app.data.examples import Data, TensorExamples, concatenated, of_examples
from floa_app.data.holdout import hold_out
from floa_app.data.site_files import SiteFiles
from floa_app.data.sites import Division
from floa_app.settings.given import Given, Source
from floa_app.settings.model import Settings
from floa_app.support.errors import InputError, blame
from floa_app.support.memory import require_memory


def read_array(path: Source, name: str) -> Tensor:
    """One array of an .npz file, or of arrays in memory, as float32 or int64."""
    if isinstance(path, Path):
        with zipfile.ZipFile(path) as archive:
            size = sum(own.file_size for own in archive.infolist())
        require_memory(size, "it", "make it smaller")
    opened = (
        nullcontext(path.value) if isinstance(path, Given) else np.load(path, allow_pickle=False)
    )
    with opened as arrays:
        if name not in arrays:
            raise InputError(f"it lacks the array {name!r}, and has {', '.join(arrays) or 'none'}")
        values = arrays[name]
    if values.dtype.kind not in "fiub" or not values.ndim:
        raise InputError(f"{name!r} must hold numbers for each example, and holds {values.dtype}")
    return torch.from_numpy(
        values.astype(np.float32 if values.dtype.kind == "f" else np.int64, "C")
    )


def read_arrays(path: Source) -> TensorExamples:
    inputs, targets = (read_array(path, name) for name in ("inputs", "targets"))
    if not 0 < len(inputs) == len(targets):
        raise InputError(f"it has {len(inputs)} inputs and {len(targets)} targets")
    return TensorExamples(inputs, targets)


def require_finite(values: Tensor, name: str) -> None:
    if not (finite := values.isfinite().reshape(len(values), -1).all(dim=1)).all():
        raise InputError(f"{name}[{int(finite.int().argmin())}] holds NaN or infinity")


def load_arrays(settings: Settings, files: SiteFiles | None = None) -> Data:
    """`files` take the place of `dataset`."""
    spec = settings.data
    paths = [part.path for part in files.parts] if files else [spec.source]
    parts = _alike([*paths, spec.test_dataset] if spec.test_dataset else paths)
    test = parts.pop() if spec.test_dataset else None
    every = concatenated(parts)
    whole = every.targets.is_floating_point() or every.targets.ndim > 1
    classes = None if whole else every.targets.numpy()
    if files:
        division = files.divide([len(part.targets) for part in parts], classes, settings)
    elif test is None:
        division = Division(*hold_out(len(every.targets), classes))
    else:
        return of_examples(every, test)
    train, held = (every.at(torch.from_numpy(rows)) for rows in (division.kept, division.held))
    return of_examples(train, test or held).at_sites(division.sites)


def _alike(paths: Sequence[Source]) -> list[TensorExamples]:
    parts: list[TensorExamples] = []
    for path in paths:
        with blame(str(path)):
            parts.append(own := read_arrays(path))
            for name in ("inputs", "targets"):
                require_finite(getattr(own, name), name)
                first, found = (_form(getattr(part, name)) for part in (parts[0], own))
                if first != found:
                    raise InputError(f"its {name} are {found}, and those of {paths[0]} {first}")
    return parts


def _form(values: Tensor) -> str:
    kind = "fractions" if values.is_floating_point() else "whole numbers"
    return f"{kind} of shape {('n', *values.shape[1:])}".replace("'", "")
