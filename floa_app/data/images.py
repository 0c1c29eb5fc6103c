"""Decoded images, and how they become a data set."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from floa_app.data.examples import Data, TensorExamples
from floa_app.data.holdout import hold_out
from floa_app.errors import InputError, blame
from floa_app.memory import require_memory

LARGEST_DECODED = 16 * 2**30
_GREY_MODES = ("1", "L", "LA", "I;16")

Pair = tuple[np.ndarray, np.ndarray]
"""Images as `(n, channels, height, width)` bytes, and their labels."""


@dataclass(frozen=True)
class Images:
    train: Pair
    test: Pair
    classes: Sequence[str]

    @classmethod
    def of(cls, train: Pair, test: Pair | None, classes: Sequence[str]) -> "Images":
        """Check the parts against each other. Without a test part, set a fifth aside."""
        if len(classes) < 2:
            raise InputError(f"it needs at least two classes, and has {len(classes)}")
        for images, labels in filter(None, (train, test)):
            if len(images) != len(labels) or len(labels) == 0:
                raise InputError(f"there are {len(images)} images for {len(labels)} labels")
            if labels.min() < 0 or labels.max() >= len(classes):
                raise InputError(f"a label lies outside 0 to {len(classes) - 1}")
        if test is None:
            kept, held = hold_out(len(train[1]), train[1])
            train, test = (train[0][kept], train[1][kept]), (train[0][held], train[1][held])
        channels = max(train[0].shape[1], test[0].shape[1])
        train, test = (_with_channels(part, channels) for part in (train, test))
        if train[0].shape[1:] != test[0].shape[1:]:
            raise InputError(
                f"training images are {train[0].shape[2:]} and test images {test[0].shape[2:]}; "
                "set image-size"
            )
        return cls(train, test, classes)

    def tensors(self) -> dict[str, torch.Tensor]:
        """The images and labels, with each channel's mean and deviation over the training set."""
        values = np.arange(256)
        counts = np.stack(
            [_histogram(self.train[0][:, channel]) for channel in range(self.train[0].shape[1])]
        )
        mean = counts @ values / counts.sum(axis=1)
        variance = (counts * (values - mean[:, None]) ** 2).sum(axis=1) / counts.sum(axis=1)
        arrays = {
            "train-images": self.train[0],
            "train-labels": self.train[1].astype(np.int64),
            "test-images": self.test[0],
            "test-labels": self.test[1].astype(np.int64),
            "mean": mean.astype(np.float32),
            "std": np.where(variance > 0, np.sqrt(variance), 1).astype(np.float32),
        }
        return {
            name: torch.from_numpy(np.require(a, requirements=["C", "W"]))
            for name, a in arrays.items()
        }


def standardised(tensors: dict[str, torch.Tensor], classes: Sequence[str]) -> Data:
    mean, std = tensors["mean"], tensors["std"]
    train, test = (
        TensorExamples(
            tensors[f"{part}-images"],
            tensors[f"{part}-labels"],
            mean[:, None, None],
            std[:, None, None],
        )
        for part in ("train", "test")
    )
    shape = list(train.inputs.shape[1:])
    preprocessing = {"kind": "image", "shape": shape, "mean": mean.tolist(), "std": std.tolist()}
    return Data(train, test, tuple(classes), preprocessing)


def decode(
    names: Sequence[Any], open_image: Callable[[Any], Image.Image], size: int = 0
) -> np.ndarray:
    """Decode images of one size, or crop and scale them to `size` squared."""
    decoded: list[np.ndarray] = []
    for name in names:
        with blame(f"cannot read the image {name}"), open_image(name) as image:
            pixels = _pixels(image, size)
        if len(names) * pixels.size > LARGEST_DECODED:
            raise InputError(
                f"{len(names)} images of {pixels.shape[1]}×{pixels.shape[2]} pixels are over the "
                f"limit of {LARGEST_DECODED // 2**30} GiB; set image-size"
            )
        if not decoded:  # they are held four times over until they are cached
            what = f"{len(names):,} images of {pixels.shape[1]}×{pixels.shape[2]} pixels"
            require_memory(4 * len(names) * pixels.size, what, "lower image-size")
        if decoded and pixels.shape[1:] != decoded[0].shape[1:]:
            raise InputError(
                f"the image {name} is {pixels.shape[1:]}, but {names[0]} is "
                f"{decoded[0].shape[1:]}; set image-size to bring them to one size"
            )
        decoded.append(pixels)
    shape = max(pixels.shape for pixels in decoded)
    return np.stack([np.broadcast_to(pixels, shape) for pixels in decoded])


def resized(images: np.ndarray, size: int) -> np.ndarray:
    if not size or images.shape[2:] == (size, size):
        return images
    last = images[:, 0] if images.shape[1] == 1 else images.transpose(0, 2, 3, 1)
    return decode(range(len(images)), lambda row: Image.fromarray(last[row]), size)


def _pixels(image: Image.Image, size: int) -> np.ndarray:
    image = ImageOps.exif_transpose(image)
    if image.mode == "I;16":  # converting would clip it, not scale it
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    image = image.convert("L" if image.mode in _GREY_MODES else "RGB")
    if size:
        image = ImageOps.fit(image, (size, size))
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def _with_channels(part: Pair, channels: int) -> Pair:
    images, labels = part
    return np.broadcast_to(images, (len(images), channels, *images.shape[2:])), labels


def _histogram(pixels: np.ndarray) -> np.ndarray:
    pieces = np.array_split(pixels, pixels.size // 2**22 + 1)
    return np.sum([np.bincount(piece.ravel(), minlength=256) for piece in pieces], axis=0)
