"""A folder of images: `CLASS/*.jpg`, or `train/CLASS/*.jpg` beside `test/CLASS/*.jpg`."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from floa_app.data.decoding import Decoder
from floa_app.data.images import Images, Pair
from floa_app.data.names import folded
from floa_app.support.errors import InputError

TEST_NAMES = ("test", "val", "valid", "validation")
_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")


def read_folder(folder: Path, decoder: Decoder) -> Images:
    parts = {child.name.lower(): child for child in subfolders(folder)}
    train = parts.get("train", folder)
    test = next((parts[name] for name in TEST_NAMES if name in parts), None)
    classes = [child.name for child in subfolders(train)]
    if not classes:
        raise InputError(f"{train} has no folders of images, one for each class")
    places = [train, test] if test and train != folder else [train]
    listed = [labelled_paths(place, classes) for place in places]  # a fault shows before decoding
    trained, *tested = ((decoder.decode(paths), np.array(labels)) for paths, labels in listed)
    return Images.of(trained, tested[0] if tested else None, classes)


def read_classes(folder: Path, classes: Sequence[str], decoder: Decoder) -> Pair:
    paths, labels = labelled_paths(folder, classes)
    return decoder.decode(paths), np.array(labels)


def labelled_paths(folder: Path, classes: Sequence[str]) -> tuple[list[str], list[int]]:
    """A class's folder may be spelt in another case than at other sites."""
    known = {folded(name): k for k, name in enumerate(classes)}
    known |= {name: k for k, name in enumerate(classes)}
    paths, labels = [], []
    for child in subfolders(folder):
        if (label := known.get(child.name, known.get(folded(child.name)))) is None:
            raise InputError(f"{folder} has the class {child.name!r}, which training lacks")
        if not (found := image_paths(child)):
            raise InputError(f"{child} holds no images")
        paths += found
        labels += [label] * len(found)
    if not paths:
        raise InputError(f"{folder} has no folders of images, one for each class")
    return paths, labels


def image_paths(path: Path) -> list[str]:
    found = walk(path) if path.is_dir() else [str(path)]
    return [own for own in found if own.lower().endswith(_SUFFIXES)]


def walk(folder: Path) -> Iterator[str]:
    """The files below a folder in a fixed order, less those that operating systems leave."""
    for parent, below, files in os.walk(folder, followlinks=True):
        below[:] = sorted(filter(_visible, below))
        yield from (os.path.join(parent, name) for name in sorted(filter(_visible, files)))


def subfolders(folder: Path) -> list[Path]:
    return [child for child in children(folder) if child.is_dir()]


def children(folder: Path) -> list[Path]:
    return sorted(child for child in folder.iterdir() if _visible(child.name))


def _visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"
