"""What each file is to become, and whether there is room to decode it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image

from .._runtime.memory import HOST, fits_with_room, require_memory

# Asking how much memory is free takes as long as decoding a small tile.
_UNCHECKED_BYTES = 2**24
# One band in float64, its mask and their temporaries.
_WORKING_BYTES_PER_PIXEL = 32
_LARGE_FILE_LOCK = threading.Lock()


@dataclass(frozen=True)
class Request:
    size: tuple[int, int]
    depth: int | None  # of a volume, if it is to be resampled
    crop: bool
    raw: bool
    n_threads: int
    series: dict[Path, list[Path]] = field(default_factory=dict)  # DICOM slices, by the first

    @contextmanager
    def room_for(self, height: int, width: int, n_bands: int, itemsize: int) -> Iterator[None]:
        """Refuse a file by its header. Those too large to decode side by side take turns."""
        if Image.MAX_IMAGE_PIXELS is not None and height * width > Image.MAX_IMAGE_PIXELS:
            raise Image.DecompressionBombError
        n_bytes = height * width * (2 * n_bands * itemsize + _WORKING_BYTES_PER_PIXEL)
        n_bytes += self.size[0] * self.size[1] * n_bands * 12  # the result in float64 and float32
        if n_bytes <= _UNCHECKED_BYTES or fits_with_room(n_bytes * self.n_threads, HOST):
            yield
            return
        with _LARGE_FILE_LOCK:
            require_memory(
                n_bytes,
                HOST,
                f"Its {n_bands:,} bands of {height}x{width} pixels",
                "Cut it into tiles, keep fewer bands, or choose a smaller size.",
            )
            yield
