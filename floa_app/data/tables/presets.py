"""The tables of the paper on unreliable clients, in the layouts that UCI publishes."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch

from floa_app.data.examples import Data, TensorExamples
from floa_app.data.holdout import hold_out
from floa_app.data.schema import Schema
from floa_app.data.tables.files import read_table
from floa_app.data.tables.headers import Header
from floa_app.data.tables.loading import table_data
from floa_app.data.tables.sources import Sources
from floa_app.settings.given import Source
from floa_app.settings.model import Settings
from floa_app.support.errors import InputError, blame, require_installed

_ADULT = (
    "age workclass fnlwgt education education-num marital-status occupation relationship race sex "
    "capital-gain capital-loss hours-per-week native-country target"
)


def _find(folder: Path, *names: str) -> Path | None:
    paths = (folder / f"{name}{suffix}" for name in names for suffix in ("", ".gz"))
    return next((path for path in paths if path.is_file()), None)


def _need(folder: Path, *names: str) -> Path:
    if (path := _find(folder, *names)) is None:
        raise InputError(f"{folder} lacks {' or '.join(names)}")
    return path


def _tables(
    train: Path,
    test: Source | None,
    labels: Sequence[str],
    settings: Settings,
    columns: Sequence[str] = (),
) -> Sources:
    test = settings.data.test_dataset or test
    tested = read_table(test, Header(labels), columns) if test else None
    return Sources([read_table(train, Header(labels), columns)], tested, labels, settings)


def adult(folder: Path, settings: Settings) -> Sources:
    train = _need(folder, "adult.data", "adult.csv")
    test = _find(folder, "adult.test") if ".data" in train.name else None
    return _tables(train, test, ["target"], settings, _ADULT.split())


def shuttle(folder: Path, settings: Settings) -> Sources:
    train, test = (
        _need(folder, "shuttle.trn", "shuttle-train.txt"),
        _need(folder, "shuttle.tst", "shuttle-test.txt"),
    )
    return _tables(train, test, ["class"], settings, [*(f"a{k}" for k in range(1, 10)), "class"])


def energy(folder: Path, settings: Settings) -> Sources:
    return _tables(_need(folder, "ENB2012_data.xlsx", "energy.xlsx"), None, ["y1", "y2"], settings)


def sports(folder: Path, settings: Settings) -> Data:
    """data/aNN/pN/sNN.txt: five seconds of 45 sensors. An example is their means and deviations."""
    paths = sorted(folder.glob("data/a??/p?/s??.txt")) or sorted(folder.glob("a??/p?/s??.txt"))
    if not paths:
        raise InputError(f"{folder} lacks data/a01/p1/s01.txt and the other segments")
    features = []
    for path in paths:
        with blame(f"{path} is damaged"):
            segment = np.loadtxt(path, delimiter=",").reshape(125, 45)
        features.append(np.concatenate([segment.mean(axis=0), segment.std(axis=0)]))
    classes, labels = np.unique([path.parts[-3] for path in paths], return_inverse=True)
    rows = np.column_stack([features, labels])
    kept, held = hold_out(len(rows), labels)
    return _matrices(rows[kept], rows[held], classes.tolist())


def uav(folder: Path, settings: Settings) -> Data:
    """The first pub_datasetN.mat: HDF5 with an example in each column, and the label last."""
    require_installed("the data set uav", "h5py")
    import h5py

    path = _need(folder, *(f"pub_dataset{number}.mat" for number in range(1, 7)))
    with blame(f"{path} is damaged"), h5py.File(path) as file:
        return _matrices(np.array(file["data_tr"]).T, np.array(file["data_te"]).T, ["other", "uav"])


def _matrices(train: np.ndarray, test: np.ndarray, classes: Sequence[str]) -> Data:
    for rows in (train, test):
        if not np.isfinite(rows).all() or not np.isin(rows[:, -1], range(len(classes))).all():
            raise InputError(f"it holds NaN, infinity, or a label outside 0 to {len(classes) - 1}")
    mean, std = train[:, :-1].mean(axis=0), train[:, :-1].std(axis=0)
    std[std == 0] = 1
    first, second = (
        TensorExamples(
            torch.tensor((rows[:, :-1] - mean) / std).float(), torch.tensor(rows[:, -1]).long()
        )
        for rows in (train, test)
    )
    return Data(
        first,
        second,
        tuple(classes),
        {"kind": "vector", "mean": mean.tolist(), "std": std.tolist()},
    )


_PRESETS: dict[str, Callable[[Path, Settings], Data | Sources]] = {
    "adult": adult,
    "shuttle": shuttle,
    "energy": energy,
    "sports": sports,
    "uav": uav,
}


def load_preset(name: str, folder: Path, settings: Settings, stored: Schema | None) -> Data:
    found = _PRESETS[name](folder, settings)
    return table_data(found, stored) if isinstance(found, Sources) else found
