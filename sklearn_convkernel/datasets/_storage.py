"""Collecting images in memory or in a .npy file, in the narrowest dtype that holds them all.

The shape given has the most images and the fewest bands that there can be. It lets hopeless work
be refused before any decoding. The first image settles the bands, and any may widen the dtype.
"""

import math
import os
import shutil
import uuid
from collections.abc import Iterable
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

import numpy as np

from .._runtime.memory import HOST, require_memory

_NARROWEST = np.dtype(np.uint8)


def store_in_memory(images: Iterable[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    stored = _allocate(shape, _NARROWEST)
    count = 0
    for image in images:
        if count == 0 and (image.shape, image.dtype) != (shape[1:], stored.dtype):
            stored = _allocate((shape[0], *image.shape), image.dtype)
        elif image.itemsize > stored.itemsize:
            narrow, stored = stored, _allocate(stored.shape, image.dtype)
            stored[:count] = narrow[:count]
            del narrow
        stored[count] = image
        count += 1
    return stored[:count]


def _allocate(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    require_memory(
        math.prod(shape) * dtype.itemsize,
        HOST,
        _describe(shape, dtype),
        "Choose a smaller size, or set memmap_path='images.npy' to keep them on disk.",
    )
    return np.empty(shape, dtype)


def store_in_file(images: Iterable[np.ndarray], shape: tuple[int, ...], file: Path) -> np.ndarray:
    """Write beside `file`, and take its place only when all is written."""
    partial = file.with_name(f".{uuid.uuid4().hex}.partial")
    stream = _create(partial, file)
    try:
        with stream:
            _write(stream, images, shape, file.parent)
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)
    return np.load(file, mmap_mode="r")


def _create(partial: Path, file: Path) -> BinaryIO:
    if file.is_dir():
        raise IsADirectoryError(f"memmap_path='{file}' is a folder. Set it to the name of a file.")
    try:
        partial.parent.mkdir(parents=True, exist_ok=True)
        return partial.open("x+b")
    except OSError as error:
        raise OSError(
            f"memmap_path='{file}' cannot be written: {error.strerror}. Choose another folder."
        ) from error


def _require_disk(shape: tuple[int, ...], dtype: np.dtype, folder: Path, written: int = 0) -> None:
    n_bytes, free = math.prod(shape) * dtype.itemsize, shutil.disk_usage(folder).free + written
    if n_bytes > free:
        raise OSError(
            f"{_describe(shape, dtype)} would take {n_bytes / 1e9:,.2f} GB, and {free / 1e9:,.2f} "
            f"GB are free in '{folder}'. Choose a smaller size, or a memmap_path on another disk."
        )


def _write(
    stream: BinaryIO, images: Iterable[np.ndarray], shape: tuple[int, ...], folder: Path
) -> None:
    dtype: np.dtype = _NARROWEST
    _require_disk(shape, dtype, folder)
    count = start = 0
    # Plain writes raise on a full disk, where writes to a memory map would kill the process.
    for image in images:
        if count == 0 or image.itemsize > dtype.itemsize:
            shape = (shape[0], *image.shape)
            _require_disk(shape, image.dtype, folder, count * image.size * dtype.itemsize)
            # The header comes last, so what a killed process leaves does not open. NumPy pads
            # headers to one length for any number of rows, and these dtypes' codes are as long.
            start = len(_header(shape, image.dtype))
            _widen(stream, start, count, dtype, image)
            dtype = image.dtype
        stream.write(image.astype(dtype, copy=False).tobytes())
        count += 1
    stream.seek(0)
    stream.write(_header((count, *shape[1:]), dtype))
    stream.flush()
    os.fsync(stream.fileno())


def _widen(stream: BinaryIO, start: int, count: int, old: np.dtype, like: np.ndarray) -> None:
    """Rewrite in place from the last image to the first, so that none is overwritten unread."""
    old_bytes = like.size * old.itemsize
    for index in reversed(range(count)):
        stream.seek(start + index * old_bytes)
        image = np.frombuffer(stream.read(old_bytes), old)
        stream.seek(start + index * like.nbytes)
        stream.write(image.astype(like.dtype).tobytes())
    stream.seek(start + count * like.nbytes)


def _header(shape: tuple[int, ...], dtype: np.dtype) -> bytes:
    fields = {"descr": dtype.str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header := BytesIO(), fields)
    return header.getvalue()


def _describe(shape: tuple[int, ...], dtype: np.dtype) -> str:
    count, *sides, n_bands = shape
    return f"{count:,} images of {'x'.join(map(str, sides))} pixels ({n_bands:,}-band {dtype})"
