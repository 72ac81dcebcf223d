"""Turns an image as people have it into a classifier's input."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from convolt.nn.memory import Array, real_array
from convolt.ops.arguments import integer

if TYPE_CHECKING:
    import PIL.Image

type Image = str | os.PathLike[str] | PIL.Image.Image | Array

MAX_SIDE = 8192
MAX_CHANNELS = 4096
ORIENTATION_TAG, SIDEWAYS = 0x0112, (5, 6, 7, 8)  # of EXIF


@dataclass(frozen=True)
class Preparation:
    """The size to which images are stretched, and the `(pixels / 255 - mean) / std` that scales them.

    `mean` and `std` are a number or one for each channel, and are kept as tuples.

    >>> Preparation(1, 2, 2, mean=0.5, std=0.5)(np.full((30, 40, 3), 255))
    array([[[[1., 1.],
             [1., 1.]]]], dtype=float32)
    """

    channels: int
    height: int
    width: int
    mean: float | Sequence[float] = 0.0
    std: float | Sequence[float] = 1.0

    def __post_init__(self) -> None:
        for name, most in (("channels", MAX_CHANNELS), ("height", MAX_SIDE), ("width", MAX_SIDE)):
            if (size := integer(name, getattr(self, name), 1)) > most:
                raise ValueError(f"{name} must be at most {most}, got {size}")
            object.__setattr__(self, name, size)
        for name in ("mean", "std"):
            values = real_array(name, getattr(self, name)).astype(float).ravel()
            if len(values) not in (1, self.channels) or not np.isfinite(values).all():
                raise ValueError(
                    f"{name} must be one finite number, or {self.channels}, got {values.tolist()}"
                )
            object.__setattr__(self, name, tuple(np.broadcast_to(values, self.channels).tolist()))
        if np.min(self.std) <= 0:
            raise ValueError(f"std must be positive, got {self.std}")

    def __call__(self, image: Image) -> Array:
        """A float32 batch of one, `(1, C, H, W)`."""
        return self.scale(self.pixels(image)[None])

    def scale(self, pixels: Array) -> Array:
        """Pixels from 0 to 255, `(N, C, H, W)` or `(C, H, W)`, as a model's float32 input."""
        pixels = real_array("pixels", pixels)
        if pixels.shape[-3:-2] != (self.channels,):
            raise ValueError(f"pixels must be (N, {self.channels}, H, W), got shape {pixels.shape}")
        mean, std = (np.reshape(values, (-1, 1, 1)) for values in (self.mean, self.std))
        x = pixels.astype(np.float32)
        x *= (1 / (255 * std)).astype(np.float32)
        x -= (mean / std).astype(np.float32)
        return x

    def pixels(self, image: Image) -> Array:
        """A path, a Pillow image or an integer array as uint8 `(C, H, W)`.

        The image is turned upright as its EXIF data says, and laid on white where it is transparent.
        An array is `(H, W)`, `(H, W, C)` or `(C, H, W)`, from 0 to 255 unless it is uint16.
        """
        import PIL.Image
        import PIL.ImageOps

        if isinstance(image, str | os.PathLike):
            with PIL.Image.open(image) as opened:
                return self.pixels(opened)
        if isinstance(image, PIL.Image.Image):
            image.load()  # so that broken pixels are not blamed on the EXIF data
            with _reading_exif():
                upright = PIL.ImageOps.exif_transpose(image)
            if not image.mode.startswith("I"):
                return self._fit(upright)
            # Pillow's own conversion would clip at 255. It reads a 16-bit PGM file as its 32-bit mode "I".
            samples = np.asarray(upright)
            deep = image.mode != "I" or image.format == "PPM" or bool(samples.max() > 255)
            return self._fit(PIL.Image.fromarray(_eight_bits(samples, sixteen_bits=deep)))
        array = _eight_bits(np.asarray(image))
        if array.shape == (self.channels, self.height, self.width):
            return array.copy()
        if array.shape == (self.height, self.width, self.channels):
            return array.transpose(2, 0, 1).copy()
        return self._fit(PIL.Image.fromarray(_channels_last(array)))

    def _fit(self, picture: PIL.Image.Image) -> Array:
        import PIL.Image

        if self.channels not in (1, 3):
            raise ValueError(
                f"only grey and RGB images can be converted: pass an array of shape "
                f"{(self.channels, self.height, self.width)}"
            )
        if picture.mode == "F":
            raise ValueError(
                "an image of floating-point samples has no fixed white: save it with 8 or 16 bits"
            )
        if picture.has_transparency_data:
            white = PIL.Image.new("RGBA", picture.size, "white")
            picture = PIL.Image.alpha_composite(white, picture.convert("RGBA"))
        if picture.mode != "L":
            picture = picture.convert("RGB")
        picture = picture.convert("L" if self.channels == 1 else "RGB")
        picture = picture.resize((self.width, self.height), PIL.Image.Resampling.BILINEAR)
        return np.asarray(picture).reshape(self.height, self.width, -1).transpose(2, 0, 1).copy()


def upright_size(image: PIL.Image.Image) -> tuple[int, int]:
    """The width and height once the image is turned as its EXIF data says. It decodes no pixels."""
    with _reading_exif():
        sideways = "exif" in image.info and image.getexif().get(ORIENTATION_TAG) in SIDEWAYS
    return (image.height, image.width) if sideways else image.size


@contextmanager
def _reading_exif() -> Iterator[None]:
    try:
        yield
    except (struct.error, SyntaxError, TypeError) as error:
        raise ValueError(f"the image's EXIF data is damaged ({error}): save it without metadata") from error


def _eight_bits(array: Any, sixteen_bits: bool = False) -> Array:
    if array.dtype == bool:
        return np.where(array, np.uint8(255), np.uint8(0))
    if array.dtype.kind not in "iu":
        raise TypeError(f"an image must be a path, a Pillow image or integer pixels, got dtype {array.dtype}")
    shift = 8 if sixteen_bits or (array.dtype.kind, array.itemsize) == ("u", 2) else 0
    if array.size == 0:
        raise ValueError(f"the image is empty: its shape is {array.shape}")
    if array.min() < 0 or int(array.max()) >> shift > 255:
        raise ValueError(f"pixels must be from 0 to {(256 << shift) - 1}, got {array.min()} to {array.max()}")
    return np.asarray(array >> shift, np.uint8)


def _channels_last(array: Array) -> Array:
    """The array as Pillow takes it: `(H, W)`, or `(H, W, C)` with 2 to 4 channels."""
    if array.ndim == 3 and array.shape[0] <= 4 < array.shape[2]:
        array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    if array.ndim != 2 and (array.ndim != 3 or array.shape[2] > 4):
        raise ValueError(f"an image must be (H, W), (H, W, C) or (C, H, W) with C up to 4, got {array.shape}")
    return array
