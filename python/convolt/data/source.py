"""What each format's reader gives, and how it fails."""

from __future__ import annotations

import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import Protocol

from PIL.Image import DecompressionBombError

from convolt.data.dataset import Array, PixelFile

type ImageShape = tuple[int, int, int]

# What gzip, zipfile, NumPy and Pillow raise on mangled files. RuntimeError is for an encrypted member.
DAMAGE = (
    ValueError, OSError, EOFError, OverflowError, RuntimeError, SyntaxError, TypeError,
    TokenError, struct.error, zipfile.BadZipFile, zlib.error, DecompressionBombError,
)  # fmt: skip


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn every fault of a file into a `ValueError` that names it."""
    try:
        yield
    except MemoryError:
        raise ValueError(f"cannot read {path}: its header claims more data than memory holds") from None
    except DAMAGE as error:
        if isinstance(error, ValueError) and str(path) in str(error):
            raise
        raise ValueError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


class Source(Protocol):
    """Labelled images in a row: those for training, then those for testing, if there are any."""

    labels: Array  # integers or names
    train_count: int
    image_shape: ImageShape  # what suits the images when the user asks for no size
    skipped: list[Path]

    def pixels(self, shape: ImageShape) -> Array | PixelFile:
        """All the images as uint8, brought to that shape."""
