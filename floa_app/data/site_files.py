"""The folder that `sites` names: a file or a sub-folder for each site."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from floa_app.data.folders import TEST_NAMES, children
from floa_app.data.names import folded, in_natural_order, positions_of
from floa_app.data.sites import Division, divide
from floa_app.settings.given import Given, Source
from floa_app.settings.model import Settings
from floa_app.support.errors import InputError

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".data", ".parquet", ".xlsx")

_NO_DATA = ("readme", "license", "licence")


@dataclass(frozen=True)
class Part:
    """A table, an .npz file, or a folder with a folder of images for each class."""

    site: int
    path: Source
    tested: bool = False


@dataclass(frozen=True)
class SiteFiles:
    names: Sequence[str]
    parts: Sequence[Part]

    @classmethod
    def find(cls, sites: Source) -> "SiteFiles":
        """The sites in a folder, or in a dict from Python, in the order of their names."""
        if isinstance(sites, Given):
            found = list(sites.value.items())
        elif sites.is_dir():
            found = [(_name(child), child) for child in children(sites) if kind_of(child)]
        else:
            raise InputError("it is not a folder" if sites.exists() else "it does not exist")
        if not found:
            raise InputError("it holds no table, no .npz file and no folder")
        found.sort(key=lambda own: in_natural_order(own[0]))
        twins = Counter(folded(name) for name, _ in found).most_common(1)[0]
        if twins[1] > 1:
            raise InputError(f"two of its files or folders are both the site {twins[0]!r}")
        parts = [part for k, (_, path) in enumerate(found) for part in _parts(k, path)]
        if odd := [part for part in parts if kind_of(part.path) != kind_of(parts[0].path)]:
            first, other = (f"{own.path} holds {kind_of(own.path)}" for own in (parts[0], odd[0]))
            raise InputError(f"all sites need one kind of data, but {first} and {other}")
        return cls([name for name, _ in found], parts)

    @property
    def kind(self) -> str:
        return kind_of(self.parts[0].path)

    def owners(self, sizes: Sequence[int]) -> np.ndarray:
        """Each example's site. `sizes` has the number of examples in each part."""
        return np.repeat([part.site for part in self.parts], sizes)

    def divide(
        self,
        sizes: Sequence[int],
        classes: np.ndarray | None,
        settings: Settings,
        groups: np.ndarray | None = None,
    ) -> Division:
        owners = self.owners(sizes)
        own_tests = np.repeat([part.tested for part in self.parts], sizes)
        has_test = bool(settings.data.test_dataset)
        tested = tested_rows(self.names, owners, settings.data.test_sites, own_tests, has_test)
        return divide(self.names, owners, classes, tested, groups)


def tested_rows(
    names: Sequence[str], owners: np.ndarray, test_sites: str, own_tests: np.ndarray, has_test: bool
) -> np.ndarray | None:
    """None if nobody has said which rows are for testing."""
    named = positions_of(test_sites, names, "site in test-sites")
    tested = own_tests | np.isin(owners, named)
    if tested.any() and has_test:
        raise InputError("test-dataset cannot go with test-sites, or with sites' own test data")
    return tested if tested.any() or has_test else None


def kind_of(path: Source) -> str:
    """`a table`, `arrays` or `images`, and empty for any other file."""
    if isinstance(path, Given):
        return "arrays" if isinstance(path.value, dict) else "a table"
    if path.is_dir():
        return "images"
    plain = Path(path.name.lower().removesuffix(".gz"))
    if plain.stem in _NO_DATA or plain.name.startswith("~$"):  # Excel's mark on an open workbook
        return ""
    return (
        "a table" if plain.suffix in TABLE_SUFFIXES else "arrays" if plain.suffix == ".npz" else ""
    )


def _name(path: Path) -> str:
    return path.name if path.is_dir() else Path(path.stem if path.suffix == ".gz" else path).stem


def _parts(site: int, path: Source) -> Iterator[Part]:
    if isinstance(path, Given):
        yield Part(site, path)
        return
    inside = [child for child in children(path) if kind_of(child)] if path.is_dir() else [path]
    if not inside:
        raise InputError(f"{path} holds no table, no .npz file and no folders of images")
    folders = {child.name.lower(): child for child in inside if child.is_dir()}
    if not folders:
        for file in inside:
            yield Part(site, file, file != path and _name(file).lower() in TEST_NAMES)
    elif "train" in folders:
        yield Part(site, folders["train"])
        yield from [Part(site, folders[name], True) for name in TEST_NAMES if name in folders][:1]
    else:
        yield Part(site, path)
