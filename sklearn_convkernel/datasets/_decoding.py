"""Decoding many files on threads, each into its pixels or the reason why it has none."""

import logging
import threading
import warnings
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, UnidentifiedImageError

from ._formats import read_file
from ._request import Request

# A camera's photo, and the copies made to rotate and convert it.
BYTES_PER_THREAD = 2**28

_IMAGES_PER_THREAD = 32
_THREAD_NAME = "image-decoder"
# Two calls that overlapped would restore each other's warning filters.
_WARNING_FILTERS_LOCK = threading.Lock()


def decode_all(files: Sequence[Path], request: Request) -> Generator[np.ndarray | str, None, None]:
    """For each file in turn, its pixels or the reason why it has none. Close it after use."""
    Image.init()
    decode = partial(_pixels_or_reason, request=request)
    with _quiet_decoders(), ThreadPoolExecutor(request.n_threads, _THREAD_NAME) as pool:
        # A span at a time, so that decoded images cannot pile up before a slow disk. The first is
        # short, as it shows how large they are.
        start, step, largest = 0, request.n_threads, 1
        while span := files[start : start + step]:
            for outcome in pool.map(decode, span):
                largest = max(largest, getattr(outcome, "nbytes", 0))
                yield outcome
            start += step
            step = request.n_threads * min(_IMAGES_PER_THREAD, 1 + BYTES_PER_THREAD // 4 // largest)


@contextmanager
def _quiet_decoders() -> Iterator[None]:
    with _WARNING_FILTERS_LOCK, warnings.catch_warnings(), ExitStack() as stack:
        # The caller's filters must not decide which images load.
        warnings.filterwarnings("ignore", module=r"PIL\.|tifffile|pydicom")
        warnings.simplefilter("error", Image.DecompressionBombWarning)
        # These log a line for each odd tag of each file. Real damage is reported as a reason.
        for logger in map(logging.getLogger, ("tifffile", "imagecodecs")):
            logger.addFilter(_is_from_another_thread)
            stack.callback(logger.removeFilter, _is_from_another_thread)
        yield


def _is_from_another_thread(record: logging.LogRecord) -> bool:
    return not threading.current_thread().name.startswith(_THREAD_NAME)


def _pixels_or_reason(file: Path, request: Request) -> np.ndarray | str:
    try:
        pixels = read_file(file, request)
        is_flat = request.depth and pixels.ndim == 3
        return "one image, and size asks for volumes; give it two sides" if is_flat else pixels
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        return (
            f"oversized, at more than {Image.MAX_IMAGE_PIXELS:,} pixels; shrink it, or raise "
            "PIL.Image.MAX_IMAGE_PIXELS"
        )
    except UnidentifiedImageError:
        return "damaged, or in a format that Pillow cannot read"
    except MemoryError as error:
        detail = str(error) or "Lower n_jobs."
        raise MemoryError(f"There is too little memory to decode '{file}'. {detail}") from None
    except ModuleNotFoundError:  # A broken install is no fault of the file's, to be skipped.
        raise
    except Exception as error:  # Decoders raise errors of many kinds on damaged files.
        return getattr(error, "strerror", None) or str(error) or type(error).__name__
