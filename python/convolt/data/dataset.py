"""Images kept as bytes, and turned into a model's input a batch at a time."""

from __future__ import annotations

import math
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convolt.nn import Preparation

type Array = NDArray[Any]


class PixelFile:
    """Equally sized uint8 images in a temporary file, so that they need not fit in memory."""

    def __init__(self, images: Iterable[Array], image_shape: tuple[int, int, int]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as this object)
        weakref.finalize(self, self._file.close)
        self._image_bytes = math.prod(image_shape)
        try:
            self._file.writelines(image.tobytes() for image in images)
            self._file.flush()
        except OSError as error:
            with suppress(OSError):  # closing tries the failed write again
                self._file.close()
            raise OSError(
                f"cannot keep the resized images in {tempfile.gettempdir()}: {error.strerror}; "
                "point TMPDIR at a disk with room, or choose a smaller size"
            ) from error
        self.shape = (self._file.tell() // self._image_bytes, *image_shape)

    def __getitem__(self, rows: Array) -> Array:
        size = self._image_bytes
        data = bytearray().join(os.pread(self._file.fileno(), size, int(row) * size) for row in rows.flat)
        return np.frombuffer(data, np.uint8).reshape(*rows.shape, *self.shape[1:])


class Images:
    """Reads like a float32 `(N, C, H, W)` array: `images[rows]` is a prepared batch.

    `rows` is a slice, or an array of integers or booleans; one integer gives one `(C, H, W)` image.
    `np.asarray(images)` prepares them all.
    """

    dtype = np.dtype(np.float32)
    ndim = 4

    def __init__(self, store: Array | PixelFile, rows: Array, preparation: Preparation) -> None:
        self._store, self._rows, self._preparation = store, rows, preparation
        self.shape = (len(rows), *store.shape[1:])

    def __len__(self) -> int:
        return len(self._rows)

    def pixels(self, rows: Any) -> Array:
        """The same images before scaling, as uint8."""
        if isinstance(rows, tuple):
            raise IndexError("an index chooses whole images: read them first, as in x[:][..., ::-1]")
        return self._store[np.asarray(self._rows[rows])]

    def __getitem__(self, rows: Any) -> Array:
        pixels = self.pixels(rows)
        return (
            self._preparation.scale(pixels) if pixels.ndim == 4 else self._preparation.scale(pixels[None])[0]
        )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[:], dtype)


class Split(NamedTuple):
    x: Images
    y: Array  # int64 indices into the classes


@dataclass(frozen=True)
class Dataset:
    """Unpacks as Keras's data sets do: `(x_train, y_train), (x_test, y_test) = dataset`."""

    train: Split
    test: Split
    classes: list[str]
    preparation: Preparation
    skipped: list[Path]  # files and folders that were passed over, since they are not or hold no images

    def __iter__(self) -> Iterator[Split]:
        return iter((self.train, self.test))
