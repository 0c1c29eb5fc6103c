"""From image files of any depth to pixels on one scale, where 0 is black and 255 white."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from floa_app.data.pictures import (
    DEPTHS,
    EIGHT_BIT,
    FLOAT,
    Picture,
    read_as_bytes,
    read_picture,
)
from floa_app.support.errors import InputError, blame
from floa_app.support.memory import require_memory

LARGEST_DECODED = 16 * 2**30
WHITE = 255

Open = Callable[[Any], Image.Image]

_LIGHT = 0.75 * WHITE
_LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)  # ITU-R 601, as in Pillow


@dataclass
class Decoder:
    """Decodes the images of one data set, or those that one model is given.

    `size` is the side that they are cropped and scaled to, or 0 to leave them as they are.
    `ranges` has the values of black and white at each depth that was met. One range serves all
    images of a depth, so that a dark one stays darker than the rest. It is None for a stored
    model that has none. `grey` turns colour into grey.
    """

    size: int = 0
    ranges: dict[str, list[float]] | None = field(default_factory=dict)
    grey: bool = False

    @classmethod
    def like(cls, preprocessing: Mapping[str, Any]) -> "Decoder":
        """One that reads other images as a model's own were read."""
        (channels, height, width), ranges = preprocessing["shape"], preprocessing.get("ranges")
        size = height if height == width else 0
        return cls(size, None if ranges is None else dict(ranges), channels == 1)

    def decode(self, names: Sequence[Any], open_image: Open = Image.open) -> np.ndarray:
        """`(n, channels, height, width)`: bytes if every image has 8 bits, and else float32."""
        decoded: list[np.ndarray] = []
        channels = width = 0
        for name, pixels in zip(names, self.each(names, open_image), strict=True):
            if len(pixels) > channels or pixels.itemsize > width:
                channels, width = max(channels, len(pixels)), max(width, pixels.itemsize)
                require_room_for_images(len(names), pixels.shape[1:], channels * width)
            if decoded and pixels.shape[1:] != decoded[0].shape[1:]:
                raise InputError(
                    f"the image {name} is {pixels.shape[1:]}, but {names[0]} is "
                    f"{decoded[0].shape[1:]}; set image-size to bring them to one size"
                )
            decoded.append(pixels)
        return np.stack([np.broadcast_to(own, (channels, *own.shape[1:])) for own in decoded])

    def each(self, names: Sequence[Any], open_image: Open = Image.open) -> Iterator[np.ndarray]:
        """Each image as `(channels, height, width)`. A new depth's range is that of all `names`."""
        reader = read_as_bytes if self.ranges is None else read_picture

        def read(name: Any) -> Picture:
            with blame(f"cannot read the image {name}"):
                return reader(partial(open_image, name))

        for name in names:
            pixels = (picture := read(name)).values
            if self.ranges is not None and picture.depth == EIGHT_BIT:
                self.ranges[EIGHT_BIT] = [0, WHITE]
            elif self.ranges is not None:
                if picture.depth not in self.ranges:
                    self.ranges = _ranges(map(read, names)) | self.ranges
                black, white = self.ranges[picture.depth]
                pixels = _scaled(picture, black, white, name)
            if picture.opacity is not None:
                pixels = _on_background(pixels, picture.opacity)
            if self.grey and pixels.shape[2] > 1:
                pixels = _in_grey(pixels)
            yield fitted(pixels.transpose(2, 0, 1), self.size)


def fitted(pixels: np.ndarray, size: int) -> np.ndarray:
    """An image of `(channels, height, width)`, cropped to a square and scaled to `size`."""
    if not size or pixels.shape[1:] == (size, size):
        return pixels

    def fit(values: np.ndarray) -> np.ndarray:
        return np.asarray(ImageOps.fit(Image.fromarray(values), (size, size)))

    if pixels.dtype == np.uint8 and len(pixels) == 3:
        return fit(pixels.transpose(1, 2, 0)).transpose(2, 0, 1)
    return np.stack([fit(channel) for channel in pixels])  # Pillow has no colours of floats


def moments_in_files(preprocessing: Mapping[str, Any]) -> tuple[list[float], list[float]]:
    """The mean and deviation in the training files' own values; at the least depth, if several."""
    mean, std, ranges = preprocessing["mean"], preprocessing["std"], preprocessing.get("ranges", {})
    black, white = next((ranges[depth] for depth in DEPTHS if depth in ranges), (0, WHITE))
    step = (white - black) / WHITE
    return [black + step * own for own in mean], [step * own for own in std]


def _ranges(pictures: Iterator[Picture]) -> dict[str, list[float]]:
    found: dict[str, tuple[float, float]] = {}
    for own in pictures:
        values = own.values if own.opacity is None else own.values[own.opacity > 0]
        low, high = found.get(own.depth, (0.0, 0.0))
        found[own.depth] = (
            min(low, float(values.min(initial=0))),
            max(high, float(values.max(initial=0))),
        )
    return {
        depth: [low, low + _span(high - low, depth)]
        for depth, (low, high) in found.items()
        if depth != EIGHT_BIT
    }


def _span(used: float, depth: str) -> float:
    """From black to white. A file's depth does not tell: a 12-bit scan is stored in 16 bits."""
    if depth == FLOAT:
        return used if used > 1 or 0 < used < 1 / WHITE else 1.0
    bits = max(8, 4 * math.ceil(math.log2(used + 1) / 4))
    return 2.0**bits - 1


def _scaled(picture: Picture, black: float, white: float, name: Any) -> np.ndarray:
    pixels = (picture.values.astype(np.float64) - black) * WHITE / (white - black)
    shown = pixels if picture.opacity is None else pixels * picture.opacity[..., None]
    if not -WHITE <= shown.mean() <= 2 * WHITE:
        raise InputError(
            f"the image {name} has values from {picture.values.min():g} to "
            f"{picture.values.max():g}, and the training set's {picture.depth} images from "
            f"{black:g} to {white:g}; save it on their scale"
        )
    return pixels.astype(np.float32)


def _on_background(pixels: np.ndarray, opacity: np.ndarray) -> np.ndarray:
    """White shows through, as in a viewer; or black, if all that is drawn is light."""
    drawn = pixels[opacity > 0]
    background = 0 if drawn.size and drawn.min() > _LIGHT else WHITE
    mixed = pixels * opacity[..., None] + background * (1 - opacity[..., None])
    return (mixed.round() if pixels.dtype == np.uint8 else mixed).astype(pixels.dtype)


def _in_grey(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype == np.uint8:
        return np.asarray(Image.fromarray(pixels).convert("L"))[..., None]
    return pixels @ _LUMA


def require_room_for_images(count: int, shape: tuple[int, ...], bytes_per_pixel: int) -> None:
    what = f"{count:,} images of {shape[0]}×{shape[1]} pixels"
    if (needed := count * math.prod(shape) * bytes_per_pixel) > LARGEST_DECODED:
        raise InputError(
            f"{what} are over the limit of {LARGEST_DECODED // 2**30} GiB; set image-size"
        )
    require_memory(4 * needed, what, "lower image-size")  # held four times over until cached
