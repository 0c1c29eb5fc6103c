"""From the `dataset` setting to examples."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from floa_app.data.arrays import load_arrays, require_finite
from floa_app.data.examples import Data, joined
from floa_app.data.image_sets import load_images
from floa_app.data.schema import Schema, read_own_data
from floa_app.data.site_files import TABLE_SUFFIXES, SiteFiles, kind_of
from floa_app.data.site_images import load_site_images
from floa_app.settings.benchmarks import BENCHMARKS, TABLE_BENCHMARKS, canonical_name
from floa_app.settings.model import Settings
from floa_app.support.errors import InputError, blame, unknown


def is_table(dataset: str) -> bool:
    name = canonical_name(dataset)
    return name in TABLE_BENCHMARKS or (name is None and Path(dataset).is_file())


def with_own_root(
    data: Data, settings: Settings, convert: Callable[[Tensor], Tensor] | None = None
) -> Data:
    """The auditor's data is read as a deployed one's is: by the others' preprocessing."""
    if not settings.root_dataset:
        return data
    with blame("root-dataset"):
        path, schema = Path(settings.root_dataset), data.description()
        own = read_own_data(path, schema, settings.decimal, settings.date_order, convert)
        require_finite(own.sample(len(own.train.targets))[0], "inputs")
    return replace(
        data,
        train=joined(data.train, own.train),
        root_examples=len(own.train.targets),
        warnings=data.warnings + own.warnings,
    )


def load_data(settings: Settings, stored: Schema | None = None) -> Data:
    """`stored` is an earlier run's `Data.description()`, by which a table is then read."""
    data = _sites(settings, stored) if settings.sites else _dataset(settings, stored)
    if settings.site_column and not data.sites:
        raise InputError(
            "site-column is for tables; give other data a folder for each site in sites"
        )
    return data


def _sites(settings: Settings, stored: Schema | None) -> Data:
    with blame(f"sites {settings.sites}"):
        files = SiteFiles.find(Path(settings.sites))
        if files.kind == "a table":
            from floa_app.data.tables import loading, sources

            return loading.table_data(sources.Sources.read(settings, files), stored)
        if files.kind == "arrays":
            return load_arrays(settings, files)
        return load_site_images(settings, files, stored)


def _dataset(settings: Settings, stored: Schema | None) -> Data:
    dataset = settings.dataset
    name, path = canonical_name(dataset), Path(dataset)
    if not name and path.is_file() and kind_of(path) == "arrays":
        with blame("dataset"):
            return load_arrays(settings)
    if is_table(dataset):
        with blame("dataset"):
            return _table(name, settings, stored)
    if settings.test_dataset:
        raise InputError(
            "test-dataset is for tables; put test images in a folder test/ beside train/"
        )
    require_known(dataset)
    return load_images(name, settings, stored)


def require_known(dataset: str) -> None:
    """Refuse a bare word that is neither a data set's name nor a path."""
    path = Path(dataset)
    if not (canonical_name(dataset) or path.exists() or len(path.parts) > 1 or path.suffix):
        raise unknown("dataset", dataset, BENCHMARKS)


def _table(preset: str | None, settings: Settings, stored: Schema | None) -> Data:
    from floa_app.data.tables import loading, presets, sources  # pandas is slow to import

    if preset is not None:
        if not settings.data_dir or not Path(settings.data_dir).is_dir():
            raise InputError(f"{preset} needs data-dir: a folder with the files from UCI")
        return presets.load_preset(preset, settings, stored)
    if not settings.dataset.lower().removesuffix(".gz").endswith(TABLE_SUFFIXES):
        raise InputError(f"{settings.dataset} is neither CSV, Parquet, xlsx nor npz, nor a folder")
    return loading.table_data(sources.Sources.read(settings), stored)
