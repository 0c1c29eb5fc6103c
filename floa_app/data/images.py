"""Decoded images, and how they become a data set."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from floa_app.data.decoding import fitted, require_room_for_images
from floa_app.data.examples import Data, TensorExamples
from floa_app.data.holdout import hold_out
from floa_app.support.errors import InputError

Pair = tuple[np.ndarray, np.ndarray]
"""Images as `(n, channels, height, width)` from 0 to 255, and their labels."""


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

    def resized(self, size: int) -> "Images":
        if not size:
            return self
        pixels = self.train[0]
        require_room_for_images(len(pixels), (size, size), pixels.shape[1] * pixels.itemsize)
        train, test = (
            (np.stack([fitted(own, size) for own in images]), labels)
            for images, labels in (self.train, self.test)
        )
        return Images(train, test, self.classes)

    def tensors(self) -> dict[str, torch.Tensor]:
        """The images and labels, with each channel's mean and deviation over the training set."""
        mean, variance = np.transpose([_moments(own) for own in self.train[0].swapaxes(0, 1)])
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


def standardised(
    tensors: dict[str, torch.Tensor], classes: Sequence[str], preprocessing: Mapping[str, Any]
) -> Data:
    """What `preprocessing` lacks, of shape, mean and deviation, comes from the tensors."""
    shape = list(tensors["train-images"].shape[1:])
    moments = {name: tensors[name].tolist() for name in ("mean", "std")}
    how = {"kind": "image", "shape": shape, **moments, **preprocessing}
    how["shape"] = [*how["shape"], *shape[len(how["shape"]) :]]
    if shape[1:] != how["shape"][1:] or shape[0] not in (1, how["shape"][0]):
        raise InputError(f"the images have shape {shape}, and the model takes {how['shape']}")
    mean, std = (torch.tensor(how[name])[:, None, None] for name in ("mean", "std"))
    train, test = (
        TensorExamples(
            tensors[f"{part}-images"].expand(-1, *how["shape"]).contiguous(),
            tensors[f"{part}-labels"],
            mean,
            std,
        )
        for part in ("train", "test")
    )
    return Data(train, test, tuple(classes), how)


def _with_channels(part: Pair, channels: int) -> Pair:
    images, labels = part
    return np.broadcast_to(images, (len(images), channels, *images.shape[2:])), labels


def _moments(pixels: np.ndarray) -> tuple[float, float]:
    """One channel's mean and variance, a piece at a time."""
    pieces = np.array_split(pixels, pixels.size // 2**22 + 1)
    if pixels.dtype == np.uint8:
        counts = np.sum([np.bincount(own.ravel(), minlength=256) for own in pieces], axis=0)
        mean = counts @ (values := np.arange(256)) / pixels.size
        return mean, (counts * (values - mean) ** 2).sum() / pixels.size
    mean = pixels.mean(dtype=np.float64)
    return mean, sum(np.square(own - mean, dtype=np.float64).sum() for own in pieces) / pixels.size
