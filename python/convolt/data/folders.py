"""Images that come as files, in a subfolder for each class."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from pathlib import Path

import numpy as np
from PIL import Image

import convolt
from convolt.data.dataset import Array, PixelFile
from convolt.data.source import ImageShape, reading
from convolt.nn.preparation import Preparation, upright_size

# A file with one of these endings must decode. Any other is skipped, and reported.
IMAGE_ENDINGS = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".jp2", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp",
    ".avif", ".heic", ".heif", ".pbm", ".pgm", ".ppm", ".pnm", ".tga",
)  # fmt: skip
# The names of splits. Data sets add to them, as in "seg_train" and "training_set".
TRAINING, TEST, VALIDATION = (
    re.compile(rf"(.*[-_ ])?({words})([-_ ]?(set|data|dataset|images))?", re.I)
    for words in ("train|training", "test|testing", "val|valid|validation|eval|evaluation|dev")
)
LARGEST_KEPT_SIDE = 128  # images that all have one size keep it, up to this
DEFAULT_SIDE = 64
IMAGES_IN_FLIGHT = 64


def _entries(folder: Path) -> list[Path]:
    """Without what systems and tools leave behind."""
    return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))


def _subfolders(folder: Path) -> list[Path]:
    return [path for path in _entries(folder) if path.is_dir()]


def _files(folder: Path, above: frozenset[str] = frozenset()) -> Iterator[Path]:
    """At any depth. Links are followed, but not round in circles."""
    if (real := os.path.realpath(folder)) not in above:
        for path in _entries(folder):
            yield from _files(path, above | {real}) if path.is_dir() else [path]


def _split_folders(root: Path) -> list[Path]:
    """The folder of the training classes, then that of the held-out ones if there is one."""
    subfolders = sorted(_subfolders(root), key=lambda path: len(path.name))  # "train" before "extra_train"
    training, test, validation = (
        [path for path in subfolders if split.fullmatch(path.name)] for split in (TRAINING, TEST, VALIDATION)
    )
    if len(subfolders) == 1 and not training and _subfolders(subfolders[0]):
        return _split_folders(subfolders[0])  # an unpacked archive's own folder
    # A test folder with no classes in it is a competition's: it has no labels.
    held_out = [folder for folder in map(_unwrapped, test + validation) if _subfolders(folder)]
    # Beside "bus" and "car", a folder of images called "train" is a class.
    if training and (test or validation or len(subfolders) == 1 or _has_only_classes(training[0])):
        return [_unwrapped(training[0]), *held_out[:1]]
    if test and validation and held_out:
        raise ValueError(f"{root} has {test[0].name} and {validation[0].name}, but no folder called train")
    return [root]


def _unwrapped(folder: Path) -> Path:
    """Unpacking train.zip often makes train/train."""
    inner = folder / folder.name
    return inner if _subfolders(folder) == [inner] else folder


def _has_only_classes(folder: Path) -> bool:
    images = (path for path in _entries(folder) if path.suffix.lower() in IMAGE_ENDINGS)
    return len(_subfolders(folder)) > 1 and not any(images)


def _header(path: Path) -> tuple[tuple[int, int], bool]:
    """The width and height, and whether the mode has colour."""
    with reading(path), Image.open(path) as image:
        return upright_size(image), Image.getmodebase(image.mode) != "L"


class ImageFolder:
    def __init__(self, root: Path) -> None:
        folders = _split_folders(root)
        above = {root / parent for folder in folders for parent in folder.relative_to(root).parents}
        self.skipped = sorted({path for parent in above for path in _entries(parent)} - above - set(folders))
        splits = [self._labelled_files(folder) for folder in folders]
        self._paths = [path for split in splits for path in split]
        self.labels: Array = np.array([label for split in splits for label in split.values()])
        self.train_count = len(splits[0])

        headers = set(map(_header, self._paths))
        (width, height), *other_sizes = {size for size, _ in headers}
        if other_sizes or max(width, height) > LARGEST_KEPT_SIDE:
            width = height = DEFAULT_SIDE
        self.image_shape = (3 if any(colour for _, colour in headers) else 1, height, width)

    def _labelled_files(self, folder: Path) -> dict[Path, str]:
        labels: dict[Path, str] = {}
        for entry in _entries(folder):
            files = list(_files(entry)) if entry.is_dir() else []
            images = [path for path in files if path.suffix.lower() in IMAGE_ENDINGS]
            self.skipped += sorted(set(files) - set(images)) if images else [entry]
            # macOS stores accents apart from their letters, and other systems do not.
            labels |= dict.fromkeys(images, unicodedata.normalize("NFC", entry.name))
        if not labels:
            raise ValueError(
                f"{folder} has no subfolders with images; expected one for each class, or IDX files"
            )
        return labels

    def _decoded(self, shape: ImageShape) -> Iterator[Array]:
        preparation = Preparation(*shape)

        def decode(path: Path) -> Array:
            with reading(path):
                return preparation.pixels(path)

        with ThreadPoolExecutor(convolt.get_num_threads()) as pool:  # Pillow releases the GIL
            for paths in batched(self._paths, IMAGES_IN_FLIGHT):
                yield from pool.map(decode, paths)

    def pixels(self, shape: ImageShape) -> PixelFile:
        """Decodes each file once, so that an unreadable one is named before training starts."""
        return PixelFile(self._decoded(shape), shape)
