"""Decoded images are kept on disk, so that each node and each later run just maps a file."""

import hashlib
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path
from torch import Tensor

from floa_app.data.decoding import Decoder
from floa_app.data.examples import Data
from floa_app.data.folders import walk
from floa_app.data.images import Images, standardised
from floa_app.support.errors import InputError
from floa_app.support.tensor_files import read_tensors, write_tensors

_VERSION = 2
_FOLDERS = "images", "features", "detectors", "given"
_OWNER_ALONE = 0o700

Decode = Callable[[Decoder], Images]
Schema = Mapping[str, Any]


def cache_folder() -> Path:
    """Our folders in it are closed to other users. It is not, since it may hold other things."""
    cache = Path(os.environ.get("FLOA_CACHE_DIR") or user_cache_path("floa"))
    for name in _FOLDERS:
        with suppress(OSError):  # read-only, or another user's
            _make_private(cache / name)
    return cache


def fingerprint(paths: Iterable[Path]) -> str:
    """Changes when a file at or below these paths is added, removed or written."""
    digest = hashlib.sha256()
    for path in paths:
        for file in walk(path) if path.is_dir() else [str(path)]:
            status = os.stat(file)
            digest.update(repr((file, status.st_size, status.st_mtime_ns)).encode())
    return digest.hexdigest()


def keep(path: Path, tensors: Mapping[str, Tensor], version: int, **notes: Any) -> None:
    """Write a file of the cache, unless its folder is read-only or another user's."""
    with suppress(OSError):  # that costs only time
        _make_private(path.parent)
        write_tensors(path, tensors, version, **notes)


def training_images(key: object, decode: Decode, size: int, stored: Schema | None) -> Data:
    """A run's images, read by the preprocessing in `stored` if an earlier run left one."""
    like = stored["preprocessing"] if stored else None
    if like is None or "ranges" in like:
        data = cached_images(key, decode, Decoder(size), None)
        if like is None or like == data.preprocessing:  # so that they are not decoded again
            return data
    ranges = dict(like["ranges"]) if like.get("ranges") is not None else None
    return cached_images(key, decode, Decoder(size, ranges), like)


def cached_images(key: object, decode: Decode, decoder: Decoder, like: Schema | None) -> Data:
    """Standardised by the preprocessing `like`, or by one that is fitted to them."""
    name = hashlib.sha256(repr((_VERSION, key, decoder)).encode()).hexdigest()[:32]
    path = cache_folder() / "images" / f"{name}.safetensors"
    try:
        tensors, notes = read_tensors(path, _VERSION)
    except InputError:  # absent or damaged
        tensors = (images := decode(decoder)).tensors()
        notes = {"classes": list(images.classes), "ranges": decoder.ranges}
        keep(path, tensors, _VERSION, **notes)
    return standardised(tensors, notes["classes"], like or {"ranges": notes["ranges"]})


def _make_private(folder: Path) -> None:
    folder.mkdir(_OWNER_ALONE, parents=True, exist_ok=True)
    folder.chmod(_OWNER_ALONE)
