"""Named image data sets in the files that their authors publish.

Each reader returns `None` if `folder` does not hold its files.
"""

import gzip
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from floa_app.data.decoding import Decoder
from floa_app.data.folders import read_classes
from floa_app.data.images import Images, Pair
from floa_app.support.errors import InputError, blame

DIGITS = tuple("0123456789")


def digits() -> Images:
    """scikit-learn's copy of the UCI handwritten digits (Alpaydin and Kaynak)."""
    from sklearn.datasets import load_digits

    bunch = load_digits()
    return Images.of((bunch.images[:, None].astype(np.uint8), bunch.target), None, DIGITS)


def idx(folder: Path, classes: Sequence[str]) -> Images | None:
    """MNIST's four files, compressed or not."""

    def find(part: str, kind: str) -> Path | None:
        return next((p for p in sorted(folder.glob(f"{part}-{kind}*ubyte*")) if p.is_file()), None)

    def read(part: str, kind: str, dimensions: int) -> np.ndarray:
        if (path := find(part, kind)) is None:
            raise InputError(f"{folder} lacks {part}-{kind}-idx{dimensions}-ubyte")
        with blame(f"{path} is damaged"):
            content = (
                gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
            )
            if content[:4] != bytes([0, 0, 8, dimensions]):
                raise ValueError("it does not start as an IDX file does")
            shape = np.frombuffer(content, ">u4", dimensions, offset=4).tolist()
            values = np.frombuffer(content, np.uint8, offset=4 + 4 * dimensions)
            if len(values) != math.prod(shape):
                raise ValueError(f"it holds {len(values)} of its {math.prod(shape)} values")
            return values.reshape(shape)

    if not any(folder.glob("*-idx?-ubyte*")):
        return None
    train, test = ((read(p, "images", 3)[:, None], read(p, "labels", 1)) for p in ("train", "t10k"))
    return Images.of(train, test, classes)


def cifar_binary(
    folder: Path, train: Sequence[str], test: str, label_bytes: int, names: str, count: int
) -> Images | None:
    """Records of label bytes, the finest last, and 3,072 bytes of pixels."""

    def read(files: Sequence[str]) -> Pair:
        pieces = []
        for name in files:
            with blame(f"{folder / name} is missing or damaged"):
                pieces.append(np.fromfile(folder / name, np.uint8).reshape(-1, label_bytes + 3072))
        records = np.concatenate(pieces)
        return records[:, label_bytes:].reshape(-1, 3, 32, 32), records[:, label_bytes - 1]

    if not (folder / train[0]).exists():
        return None
    listed = (folder / names).read_text("utf-8").split() if (folder / names).exists() else []
    return Images.of(read(train), read([test]), listed or [str(c) for c in range(count)])


def cifar_python(folder: Path, name: str) -> Images | None:
    """What torchvision downloads. It opens these pickles only if their checksums match."""
    import torchvision

    reader = getattr(torchvision.datasets, name)
    if folder.name != reader.base_folder:
        return None
    train, test = (reader(folder.parent, train=flag) for flag in (True, False))
    pairs = [(part.data.transpose(0, 3, 1, 2), np.array(part.targets)) for part in (train, test)]
    return Images.of(pairs[0], pairs[1], train.classes)


def svhn(folder: Path) -> Images | None:
    """The cropped digits, whose files label the digit 0 as 10."""
    from scipy.io import loadmat

    def read(part: str) -> Pair:
        path = folder / f"{part}_32x32.mat"
        with blame(f"{path} is missing or damaged"), path.open("rb") as file:
            content = loadmat(file)
            return content["X"].transpose(3, 2, 0, 1), content["y"].ravel() % 10

    if not (folder / "train_32x32.mat").exists():
        return None
    return Images.of(read("train"), read("test"), DIGITS)


def tiny_imagenet(folder: Path) -> Images | None:
    """Its test images have no labels, so the validation images serve for testing."""
    annotations = folder / "val" / "val_annotations.txt"
    if not annotations.exists() or not (folder / "val" / "images").is_dir():
        return None
    classes = sorted((folder / "wnids.txt").read_text("utf-8").split())
    with blame(f"{annotations} is damaged"):
        rows = [line.split() for line in annotations.read_text("utf-8").splitlines() if line]
        labels = np.array([classes.index(row[1]) for row in rows])
    train = read_classes(folder / "train", classes, decoder := Decoder())
    images = decoder.decode([folder / "val" / "images" / row[0] for row in rows])
    return Images.of(train, (images, labels), classes)
