"""Finished tiles of a Gram matrix, kept in a folder.

A tile's name is a hash of the settings and of its images, so no other computation can find it. Its
file is in NumPy's format and ends in a checksum, which a half-written or damaged one fails.
"""

import hashlib
import os
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np

_FORMAT = 1
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def open_folder(checkpoint_dir: Any) -> Path | None:
    """Create the folder, and find out now if it cannot be written."""
    if checkpoint_dir is None:
        return None
    if not isinstance(checkpoint_dir, str | os.PathLike):
        raise ValueError(f"checkpoint_dir must be a path or None; got {checkpoint_dir!r}.")
    folder = Path(checkpoint_dir).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OSError(
            f"checkpoint_dir={str(folder)!r} cannot be written: {error.strerror}. Set it to "
            "another folder or to None; in a fitted boosted model, with model.kernel_.set_params."
        ) from error
    return folder


def tile_path(folder: Path, *description: Any) -> Path:
    """`description` is plain values that say all that the tile depends on."""
    name = hashlib.sha256(repr((_FORMAT, *description)).encode()).hexdigest()[:32]
    return folder / f"tile-{name}.npy"


def load_tile(path: Path) -> np.ndarray | None:
    stored = path.read_bytes() if path.exists() else b""
    content, checksum = stored[:-_CHECKSUM_BYTES], stored[-_CHECKSUM_BYTES:]
    return np.load(BytesIO(content)) if hashlib.sha256(content).digest() == checksum else None


def save_tile(path: Path, tile: np.ndarray) -> None:
    np.save(content := BytesIO(), tile)
    path.write_bytes(content.getvalue() + hashlib.sha256(content.getvalue()).digest())
