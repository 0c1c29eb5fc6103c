"""From the `dataset` setting, or from a party's folder, to images."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from floa_app.data import published
from floa_app.data.cache import cached_images, fingerprint, training_images
from floa_app.data.decoding import Decoder
from floa_app.data.examples import Data, Examples
from floa_app.data.folders import read_classes, read_folder
from floa_app.data.hub import read_hub
from floa_app.data.images import Images
from floa_app.data.named import IMAGE_SETS
from floa_app.settings.specs import DataSpec
from floa_app.support.errors import InputError, blame

_HUB_ID = re.compile(r"(\w[\w.-]*/[\w.-]+)(?::(.+))?")
_NO_HUB_ID = (".csv", ".xlsx", ".parquet", ".gz")


def load_images(spec: DataSpec, stored: Mapping[str, Any] | None = None) -> Data:
    """The images that `dataset` names. `stored` is the description of a run that resumes."""
    name, dataset, size = spec.benchmark, str(spec.dataset), spec.image_size or 0
    if name:
        with blame(f"dataset {name}"):
            key, read = _named(name, spec.data_dir)
            return training_images(key, lambda _: read().resized(size), size, stored)
    if (path := Path(dataset)).is_dir():
        with blame(f"dataset {dataset}"):
            key = fingerprint([path])
            return training_images(key, lambda own: read_folder(path, own), size, stored)
    if (hub := _HUB_ID.fullmatch(dataset)) and path.suffix not in _NO_HUB_ID:
        with blame(f"dataset {dataset} is not a path here, and as a hub id it fails"):
            source = hub[1], hub[2] or "", spec.label
            return training_images(source, lambda own: read_hub(*source, own), size, stored)
    raise InputError(f"dataset {path.absolute()} does not exist")


def own_images(folder: Path, schema: Mapping[str, Any]) -> Examples:
    """A party's folder of classes, read and standardised as the federation's images were."""
    how, classes = schema["preprocessing"], schema["classes"]

    def decode(decoder: Decoder) -> Images:
        images, labels = read_classes(folder, classes, decoder)
        return Images((images, labels), (images[:1], labels[:1]), classes)

    return cached_images((fingerprint([folder]), classes), decode, Decoder.like(how), how).train


def _named(name: str, folder: Path | None) -> tuple[object, Callable[[], Images]]:
    if name == "digits":
        return name, published.digits
    source = IMAGE_SETS[name]
    if not folder:
        return name, source.from_hub
    if not folder.is_dir():
        raise InputError(f"data-dir {folder} is not a folder")
    # One folder may hold many data sets, and walking through the others takes seconds.
    *own, _ = source.places(folder)
    beside = [path for path in sorted(folder.iterdir()) if path.is_file() or path.name == "train"]
    key = fingerprint([*own, *beside] if own else [folder])
    return (name, key), lambda: source.from_files(folder)
