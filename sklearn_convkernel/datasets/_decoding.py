"""Turning image files into upright RGB pixels of one size."""

import math
import struct
import threading
import warnings
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from .._common.memory import spans

# A camera's photo, and the copies made to rotate and convert it.
BYTES_PER_THREAD = 2**28

_MOST_JPEG_REDUCTION = 8
_LEAST_OVERSAMPLING = 4
_IMAGES_PER_THREAD = 32
# Two calls that overlapped would restore each other's warning filters.
_WARNING_FILTERS_LOCK = threading.Lock()


def decode_all(
    files: Sequence[Path], height: int, width: int, n_threads: int
) -> Generator[np.ndarray | str, None, None]:
    """For each file in turn, its pixels or the reason why it has none. Close it after use."""
    Image.init()
    # For EPS, Pillow would run Ghostscript on the file, whatever its name.
    formats = [name for name in Image.ID if name != "EPS"]
    decode = partial(_pixels_or_reason, height=height, width=width, formats=formats)
    # A span at a time, so that decoded images cannot pile up before a slow disk.
    step = n_threads * _IMAGES_PER_THREAD
    with _WARNING_FILTERS_LOCK, warnings.catch_warnings(), ThreadPoolExecutor(n_threads) as pool:
        # The caller's filters must not decide which images load.
        warnings.filterwarnings("ignore", module=r"PIL\.")
        warnings.simplefilter("error", Image.DecompressionBombWarning)
        for span in spans(len(files), step):
            yield from pool.map(decode, files[span])


def _pixels_or_reason(file: Path, height: int, width: int, formats: list[str]) -> np.ndarray | str:
    try:
        with file.open("rb") as stream, Image.open(stream, formats=formats) as image:
            _decode_no_finer_than_needed(image, max(height, width))
            _turn_upright(image)
            return np.asarray(ImageOps.fit(_to_rgb(image), (width, height)))
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        return (
            f"oversized, at more than {Image.MAX_IMAGE_PIXELS:,} pixels; shrink it, or raise "
            "PIL.Image.MAX_IMAGE_PIXELS"
        )
    except UnidentifiedImageError:
        return "damaged, or in a format that Pillow cannot read"
    except MemoryError:
        raise MemoryError(f"Memory ran out while decoding '{file}'. Lower n_jobs.") from None
    except Exception as error:  # Pillow's decoders raise errors of many kinds on damaged files.
        return getattr(error, "strerror", None) or str(error) or type(error).__name__


def _decode_no_finer_than_needed(image: Image.Image, side: int) -> None:
    # A reduction that did not divide both sides would pad them, and shift the picture.
    reduction = math.gcd(*image.size, _MOST_JPEG_REDUCTION)
    least = _LEAST_OVERSAMPLING * side
    image.draft(None, (max(least, image.width // reduction), max(least, image.height // reduction)))


def _turn_upright(image: Image.Image) -> None:
    image.load()
    # Malformed metadata is no reason to lose good pixels. Pillow raises on it before it finds the
    # orientation, or after it has turned the image.
    with suppress(SyntaxError, struct.error, TypeError, ValueError, AttributeError):
        ImageOps.exif_transpose(image, in_place=True)


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image)
    if image.has_transparency_data:
        # The colours stored under transparent pixels are arbitrary.
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scale deep grey levels, which Pillow's own conversion would clip at 255."""
    levels = np.asarray(image)
    is_float = image.mode == "F"
    white = 1 if is_float else 2**16 - 1
    if not 0 <= levels.min() <= levels.max() <= white:
        raise ValueError(
            f"values from {levels.min():g} to {levels.max():g}; scale them to lie in 0 to {white}"
        )
    # The high byte is also what Pillow keeps of 16-bit colour.
    grey = (np.rint(255 * levels) if is_float else levels >> 8).astype(np.uint8)
    if "transparency" in image.info:
        grey[levels == image.info["transparency"]] = 255
    return Image.fromarray(grey)
