"""From the `dataset` setting to examples."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from floa_app.data.arrays import load_arrays, require_finite
from floa_app.data.choosing import chooses_recipe
from floa_app.data.examples import SURVIVAL, Data, joined
from floa_app.data.image_sets import load_images
from floa_app.data.schema import Schema, read_own_data
from floa_app.data.site_files import TABLE_SUFFIXES, SiteFiles, kind_of
from floa_app.data.site_images import load_site_images
from floa_app.data.standardising import KIND, standardised
from floa_app.data.stored import initial_description
from floa_app.settings.benchmarks import BENCHMARKS, TABLE_BENCHMARKS, canonical_name
from floa_app.settings.given import Given, Source
from floa_app.settings.model import Settings
from floa_app.settings.specs import DataSpec
from floa_app.support.errors import InputError, blame, unknown


def is_table(spec: DataSpec) -> bool:
    """Whether `dataset` is a table or a file of arrays, and so holds no images."""
    if spec.benchmark:
        return spec.benchmark in TABLE_BENCHMARKS
    return isinstance(spec.source, Given) or spec.source.is_file()


def with_own_root(
    data: Data, spec: DataSpec, convert: Callable[[Tensor], Tensor] | None = None
) -> Data:
    """The auditor's data is read as a deployed one's is: by the others' preprocessing."""
    if not spec.root_dataset:
        return data
    with blame("root-dataset"):
        schema = data.description()
        own = read_own_data(spec.root_dataset, schema, spec.decimal, spec.date_order, convert)
        require_finite(own.sample(len(own.train.targets))[0], "inputs")
    return replace(
        data,
        train=joined(data.train, own.train),
        root_examples=len(own.train.targets),
        warnings=data.warnings + own.warnings,
    )


def load_data(settings: Settings, stored: Schema | None = None) -> Data:
    """`stored` is an earlier run's `Data.description()`, by which a table is then read."""
    spec = settings.data
    data = _sites(spec.sites, settings, stored) if spec.sites else _dataset(settings, stored)
    if spec.site_column and not data.sites:
        raise InputError(
            "site-column is for tables; give other data a folder for each site in sites"
        )
    if spec.objective == SURVIVAL and data.objective != SURVIVAL:
        raise InputError("survival needs a table, with label=TIME,EVENT")
    return data


def _sites(sites: Source, settings: Settings, stored: Schema | None) -> Data:
    with blame(f"sites {sites}"):
        files = SiteFiles.find(sites)
        if files.kind == "a table":
            from floa_app.data.tables import loading, sources

            return loading.table_data(sources.Sources.read(settings, files), stored)
        if files.kind == "arrays":
            return _arrays(settings, stored, files)
        return load_site_images(settings, files, stored)


def _dataset(settings: Settings, stored: Schema | None) -> Data:
    spec = settings.data
    if is_table(spec):
        with blame("dataset"):
            is_arrays = not spec.benchmark and kind_of(spec.source) == "arrays"
            return _arrays(settings, stored) if is_arrays else _table(settings, stored)
    if spec.test_dataset:
        raise InputError(
            "test-dataset is for tables; put test images in a folder test/ beside train/"
        )
    require_known(str(spec.dataset))
    return load_images(spec, stored)


def _arrays(settings: Settings, stored: Schema | None, files: SiteFiles | None = None) -> Data:
    """They are scaled as the stored run's or the initial model's were, if there is one."""
    data, earlier = load_arrays(settings, files), stored or initial_description(settings.training)
    if earlier:
        how = earlier["preprocessing"]
        return standardised(data, how) if how.get("kind") == KIND else data
    is_ours = chooses_recipe(settings) and not settings.training.initial_model
    wanted = settings.data.standardise if "standardise" in settings.given else is_ours
    return standardised(data) if wanted and data.sample(1)[0].ndim > 1 else data


def require_known(dataset: str) -> None:
    """Refuse a bare word that is neither a data set's name nor a path."""
    path = Path(dataset)
    if not (canonical_name(dataset) or path.exists() or len(path.parts) > 1 or path.suffix):
        raise unknown("dataset", dataset, BENCHMARKS)


def _table(settings: Settings, stored: Schema | None) -> Data:
    from floa_app.data.tables import loading, presets, sources  # pandas is slow to import

    spec = settings.data
    if spec.benchmark:
        if not spec.data_dir or not spec.data_dir.is_dir():
            raise InputError(f"{spec.benchmark} needs data-dir: a folder with the files from UCI")
        return presets.load_preset(spec.benchmark, spec.data_dir, settings, stored)
    name = str(spec.dataset).lower().removesuffix(".gz")
    if isinstance(spec.dataset, str) and not name.endswith(TABLE_SUFFIXES):
        raise InputError(f"{spec.dataset} is neither CSV, Parquet, xlsx nor npz, nor a folder")
    return loading.table_data(sources.Sources.read(settings), stored)
