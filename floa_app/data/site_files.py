"""The folder that `sites` names: a file or a sub-folder for each site."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from floa_app.data.folders import TEST_NAMES, children
from floa_app.data.names import folded, in_natural_order, positions_of
from floa_app.data.sites import Division, divide
from floa_app.settings.model import Settings
from floa_app.support.errors import InputError

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".data", ".parquet", ".xlsx")

_NO_DATA = ("readme", "license", "licence")


@dataclass(frozen=True)
class Part:
    """A table, an .npz file, or a folder with a folder of images for each class."""

    site: int
    path: Path
    tested: bool = False


@dataclass(frozen=True)
class SiteFiles:
    names: Sequence[str]
    parts: Sequence[Part]

    @classmethod
    def find(cls, folder: Path) -> "SiteFiles":
        if not folder.is_dir():
            raise InputError("it is not a folder" if folder.exists() else "it does not exist")
        found = sorted(
            (child for child in children(folder) if kind_of(child)),
            key=lambda path: in_natural_order(_name(path)),
        )
        if not found:
            raise InputError("it holds no table, no .npz file and no folder")
        twins = Counter(folded(_name(path)) for path in found).most_common(1)[0]
        if twins[1] > 1:
            raise InputError(f"two of its files or folders are both the site {twins[0]!r}")
        parts = [part for k, path in enumerate(found) for part in _parts(k, path)]
        if odd := [part for part in parts if kind_of(part.path) != kind_of(parts[0].path)]:
            first, other = (f"{own.path} holds {kind_of(own.path)}" for own in (parts[0], odd[0]))
            raise InputError(f"all sites need one kind of data, but {first} and {other}")
        return cls([_name(path) for path in found], parts)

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
        has_test = bool(settings.test_dataset)
        tested = tested_rows(self.names, owners, settings.test_sites, own_tests, has_test)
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


def kind_of(path: Path) -> str:
    """`a table`, `arrays` or `images`, and empty for any other file."""
    if path.is_dir():
        return "images"
    plain = Path(path.name.lower().removesuffix(".gz"))
    if plain.stem in _NO_DATA or plain.name.startswith("~$"):  # Excel's mark on an open workbook
        return ""
    return "a table" if plain.suffix in TABLE_SUFFIXES else "arrays" * (plain.suffix == ".npz")


def _name(path: Path) -> str:
    return path.name if path.is_dir() else Path(path.stem if path.suffix == ".gz" else path).stem


def _parts(site: int, path: Path) -> Iterator[Part]:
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
