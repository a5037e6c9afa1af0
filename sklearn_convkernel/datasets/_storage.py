"""Collecting images in memory or in a .npy file. The shape given is the most there can be."""

import math
import os
import shutil
import uuid
from collections.abc import Iterable
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

import numpy as np

from .._common.memory import HOST, require_memory


def store_in_memory(images: Iterable[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    require_memory(
        math.prod(shape),
        HOST,
        _describe(shape),
        "Choose a smaller size, or set memmap_path='images.npy' to keep them on disk.",
    )
    stored = np.empty(shape, np.uint8)
    count = 0
    for image in images:
        stored[count] = image
        count += 1
    return stored[:count]


def store_in_file(images: Iterable[np.ndarray], shape: tuple[int, ...], file: Path) -> np.ndarray:
    """Write beside `file`, and take its place only when all is written."""
    partial = file.with_name(f".{uuid.uuid4().hex}.partial")
    stream = _create(partial, file)
    try:
        with stream:
            _require_disk(shape, file.parent)
            _write(stream, images, shape)
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)
    return np.load(file, mmap_mode="r")


def _create(partial: Path, file: Path) -> BinaryIO:
    if file.is_dir():
        raise IsADirectoryError(f"memmap_path='{file}' is a folder. Set it to the name of a file.")
    try:
        partial.parent.mkdir(parents=True, exist_ok=True)
        return partial.open("xb")
    except OSError as error:
        raise OSError(
            f"memmap_path='{file}' cannot be written: {error.strerror}. Choose another folder."
        ) from error


def _require_disk(shape: tuple[int, ...], folder: Path) -> None:
    n_bytes, free = math.prod(shape), shutil.disk_usage(folder).free
    if n_bytes > free:
        raise OSError(
            f"{_describe(shape)} would take {n_bytes / 1e9:,.2f} GB, and {free / 1e9:,.2f} GB are "
            f"free in '{folder}'. Choose a smaller size, or a memmap_path on another disk."
        )


def _write(stream: BinaryIO, images: Iterable[np.ndarray], shape: tuple[int, ...]) -> None:
    # The header comes last, so what a killed process leaves does not open. NumPy pads headers to
    # one length for any number of rows.
    stream.seek(len(_header(shape)))
    count = 0
    # Plain writes raise on a full disk, where writes to a memory map would kill the process.
    for image in images:
        stream.write(image.tobytes())
        count += 1
    stream.seek(0)
    stream.write(_header((count, *shape[1:])))
    stream.flush()
    os.fsync(stream.fileno())


def _header(shape: tuple[int, ...]) -> bytes:
    fields = {"descr": "|u1", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header := BytesIO(), fields)
    return header.getvalue()


def _describe(shape: tuple[int, ...]) -> str:
    return f"{shape[0]:,} images of {shape[1]}x{shape[2]} pixels"
