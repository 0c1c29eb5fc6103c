"""One image file's values, upright and at the depth at which they were stored."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from PIL.ExifTags import Base as Tag

from floa_app.support.errors import InputError

DEPTHS = EIGHT_BIT, SIXTEEN_BIT, THIRTY_TWO_BIT, FLOAT = "8-bit", "16-bit", "32-bit", "float"

Opener = Callable[[], Image.Image]

_GREY_MODES = ("1", "L", "LA")
_OTHER_BYTE = {"16B": "16L", "16L": "16B", "16N": "16B" if sys.byteorder == "little" else "16L"}
_NATIVE = {"I;16BS": "I;16NS", "I;32BS": "I;32NS", "F;32BF": "F;32NF"}
_UNSIGNED, _IN_PLANES = (1,), 2  # values of TIFF's tags


@dataclass(frozen=True)
class Picture:
    values: np.ndarray
    """`(height, width, channels)`, with one channel or three."""
    depth: str = EIGHT_BIT
    opacity: np.ndarray | None = None
    """`(height, width)`, from 0 to 1."""


def read_picture(opened: Opener) -> Picture:
    """`opened` may be called twice."""
    with opened() as image:
        if image.mode == "F" or image.mode.startswith("I"):
            return _deep_grey(image)
        if _has_deep_colour(image):
            return _deep_colour(image, opened)
        image = ImageOps.exif_transpose(image)
    mode = "L" if image.mode in _GREY_MODES else "RGB"
    if not image.has_transparency_data:
        return Picture(np.atleast_3d(np.asarray(image.convert(mode))))
    values = np.asarray(image.convert(f"{mode}A"))
    return Picture(values[..., :-1], EIGHT_BIT, values[..., -1] / 255)


def read_as_bytes(opened: Opener) -> Picture:
    """For a stored model whose description has no `ranges`: it learnt from images read so."""
    with opened() as image:
        image = ImageOps.exif_transpose(image)
    if image.mode == "I;16":
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    mode = "L" if image.mode in _GREY_MODES else "RGB"
    return Picture(np.atleast_3d(np.asarray(image.convert(mode))))


def _deep_grey(image: Any) -> Picture:
    tags = getattr(image, "tag_v2", {})
    if _decoder(image) == "libtiff":  # it gives native bytes, which Pillow would swap again
        _unpack_as(image, _NATIVE.get(_layout(image), _layout(image)))
    values = np.asarray(ImageOps.exif_transpose(image))
    if image.mode == "F":
        if not np.isfinite(values).all():
            raise InputError("it holds NaN or infinity")
        return Picture(values[..., None], FLOAT)
    if tags.get(Tag.BitsPerSample) == (32,):
        is_unsigned = tags.get(Tag.SampleFormat, _UNSIGNED) == _UNSIGNED  # Pillow's are all signed
        return Picture(
            (values.view(np.uint32) if is_unsigned else values)[..., None], THIRTY_TWO_BIT
        )
    return _keyed(values[..., None], image)


def _has_deep_colour(image: Any) -> bool:
    if _decoder(image) == "ppm":
        return bool(image.tile[0].args[1] > 255)
    tags = getattr(image, "tag_v2", {})
    if tags.get(Tag.PlanarConfiguration) == _IN_PLANES and 16 in tags.get(Tag.BitsPerSample, ()):
        raise InputError("its 16-bit colours are stored in separate planes; save them interleaved")
    return image.mode in ("RGB", "RGBA") and _layout(image).partition(";")[2] in _OTHER_BYTE


def _deep_colour(image: Any, opened: Opener) -> Picture:
    """Pillow keeps one byte of each 16-bit colour, so the file is read again for the other."""

    def unpacked(layout: str) -> np.ndarray:
        with opened() as again:
            _unpack_as(again, layout)
            return np.asarray(ImageOps.exif_transpose(again)).astype(np.uint16)

    if _decoder(image) == "ppm":  # its header names white
        values = unpacked("RGB;16B") << 8 | unpacked("RGB;16L")
        return Picture(values * (65535 / image.tile[0].args[1]), SIXTEEN_BIT)
    channels, _, order = _layout(image).upper().partition(";")
    if channels == "LA":  # two channels of two bytes, read as four of one
        both = unpacked("RGBA")
        values = both[..., ::2] << 8 | both[..., 1::2]
    else:
        values = unpacked(f"{channels};{order}") << 8 | unpacked(f"{channels};{_OTHER_BYTE[order]}")
    if image.mode == "RGBA":
        return Picture(values[..., :-1], SIXTEEN_BIT, values[..., -1] / 65535)
    return _keyed(values, image)


def _keyed(values: np.ndarray, image: Image.Image) -> Picture:
    """A PNG may name one colour as transparent."""
    key = image.info.get("transparency")
    return Picture(values, SIXTEEN_BIT, None if key is None else 1.0 * (values != key).any(axis=2))


def _decoder(image: Any) -> str:
    return image.tile[0].codec_name if getattr(image, "tile", None) else ""


def _layout(image: Any) -> str:
    """How the file's bytes are laid out, which Pillow calls the raw mode: `RGB;16B`."""
    arguments = image.tile[0].args if _decoder(image) else None
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)


def _unpack_as(image: Any, layout: str) -> None:
    def changed(tile: Any) -> Any:
        if tile.codec_name == "ppm":
            return tile._replace(codec_name="raw", args=layout)
        rest = tile.args[1:] if isinstance(tile.args, tuple) else ()
        return tile._replace(args=(layout, *rest) if rest else layout)

    image.tile = list(map(changed, image.tile))
