"""From the `dataset` setting to examples."""

import re
from collections.abc import Callable
from pathlib import Path

from floa_app.data import published
from floa_app.data.cache import cached_images, fingerprint
from floa_app.data.examples import Data
from floa_app.data.folders import read_folder
from floa_app.data.hub import read_hub
from floa_app.data.images import Images, resized
from floa_app.data.named import IMAGE_SETS
from floa_app.errors import InputError, blame, unknown
from floa_app.settings.model import Settings

TABLE_PRESETS = ("adult", "shuttle", "energy", "sports", "uav")
DATASETS = ["digits", *IMAGE_SETS, *TABLE_PRESETS]

_HUB_ID = re.compile(r"(\w[\w.-]*/[\w.-]+)(?::(.+))?")


def canonical_name(dataset: str) -> str | None:
    """The known data set that is meant, in any spelling: CIFAR-10, cifar_10 or cifar10."""
    spellings = {name.replace("-", ""): name for name in DATASETS}
    return spellings.get(re.sub(r"[-_ ]", "", dataset.lower()))


def is_table(dataset: str) -> bool:
    name = canonical_name(dataset)
    return name in TABLE_PRESETS or (name is None and Path(dataset).is_file())


def load_data(settings: Settings) -> Data:
    dataset, size = settings.dataset, settings.image_size
    name, path = canonical_name(dataset), Path(dataset)
    if is_table(dataset):
        with blame("dataset"):
            return _table(name, settings)
    if settings.test_dataset:
        raise InputError(
            "test-dataset is for tables; put test images in a folder test/ beside train/"
        )
    if name:
        with blame(f"dataset {name}"):
            key, decode = _named(name, settings.data_dir)
            return cached_images((key, size), lambda: _resized(decode(), size))
    if path.is_dir():
        with blame(f"dataset {dataset}"):
            return cached_images((fingerprint([path]), size), lambda: read_folder(path, size))
    if (hub := _HUB_ID.fullmatch(dataset)) and path.suffix not in (
        ".csv",
        ".xlsx",
        ".parquet",
        ".gz",
    ):
        with blame(f"dataset {dataset} is not a path here, and as a hub id it fails"):
            arguments = hub[1], hub[2] or "", settings.label, size
            return cached_images(arguments, lambda: read_hub(*arguments))
    require_known(dataset)
    raise InputError(f"dataset {path.absolute()} does not exist")


def require_known(dataset: str) -> None:
    """Refuse a bare word that is neither a data set's name nor a path."""
    path = Path(dataset)
    if not (canonical_name(dataset) or path.exists() or len(path.parts) > 1 or path.suffix):
        raise unknown("dataset", dataset, DATASETS)


def _table(preset: str | None, settings: Settings) -> Data:
    from floa_app.data.tables import files, loading, presets  # pandas is slow to import

    if preset is not None:
        if not settings.data_dir or not Path(settings.data_dir).is_dir():
            raise InputError(f"{preset} needs data-dir: a folder with the files from UCI")
        return presets.PRESETS[preset](Path(settings.data_dir), settings)
    if not files.is_table(Path(settings.dataset)):
        raise InputError(f"{settings.dataset} is neither CSV, Parquet nor xlsx, nor a folder")
    return loading.load_table(settings)


def _named(name: str, data_dir: str) -> tuple[object, Callable[[], Images]]:
    if name == "digits":
        return name, published.digits
    source, folder = IMAGE_SETS[name], Path(data_dir)
    if not data_dir:
        return name, source.from_hub
    if not folder.is_dir():
        raise InputError(f"data-dir {folder} is not a folder")
    # One folder may hold many data sets, and walking through the others takes seconds.
    *own, _ = source.places(folder)
    beside = [path for path in sorted(folder.iterdir()) if path.is_file() or path.name == "train"]
    key = fingerprint([*own, *beside] if own else [folder])
    return (name, key), lambda: source.from_files(folder)


def _resized(images: Images, size: int) -> Images:
    train, test = (
        (resized(pixels, size), labels) for pixels, labels in (images.train, images.test)
    )
    return Images(train, test, images.classes)
