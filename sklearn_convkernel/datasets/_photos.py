"""Reading with Pillow: photos, and the formats that have no reader of their own."""

import math
from contextlib import suppress
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image

from ._raster import Raster, to_pixels, usual_full_scale
from ._request import Request
from ._resizing import resize_photo

_MOST_JPEG_REDUCTION = 8
_LEAST_OVERSAMPLING = 4
_STRETCHED = {"L;2": 85, "L;4": 17}
# By EXIF orientation. `ImageOps.exif_transpose` writes all the tags back, and fails on a bad one.
_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def read_photo(stream: BinaryIO, request: Request) -> np.ndarray:
    # Pillow tries these in turn. For EPS it would run Ghostscript on the file, whatever its name.
    formats = ["JPEG", "PNG", *(name for name in Image.ID if name != "EPS")]
    with Image.open(stream, formats=formats) as stored:
        _decode_no_finer_than_needed(stored, max(request.size))
        # Pillow stretches grey levels of 2 and 4 bits.
        step = _STRETCHED.get(str(stored.tile[0].args), 1) if request.raw and stored.tile else 1
        stored.load()
        turn = _TRANSPOSES.get(exif_orientation(stored))
        image = stored if turn is None else stored.transpose(turn)
        if image.mode.startswith(("I", "F")) or request.raw:
            values = np.atleast_3d(np.asarray(image, np.uint8 if image.mode == "1" else None))
            return to_pixels(
                Raster(values // step if step > 1 else values, usual_full_scale(values.dtype)),
                request,
            )
        return resize_photo(_to_grey_or_rgb(image), request.size, request.crop)


def exif_orientation(image: Image.Image) -> Any:
    # Malformed metadata, on which Pillow raises many kinds, is no reason to lose good pixels.
    with suppress(Exception):
        return image.getexif().get(ExifTags.Base.Orientation)
    return None


def _decode_no_finer_than_needed(image: Image.Image, side: int) -> None:
    # A reduction that did not divide both sides would pad them, and shift the picture.
    reduction = math.gcd(*image.size, _MOST_JPEG_REDUCTION)
    least = _LEAST_OVERSAMPLING * side
    image.draft(None, (max(least, image.width // reduction), max(least, image.height // reduction)))


def _to_grey_or_rgb(image: Image.Image) -> Image.Image:
    mode = "L" if _is_grey(image) else "RGB"
    if image.has_transparency_data:
        # The colours stored under transparent pixels are arbitrary.
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def _is_grey(image: Image.Image) -> bool:
    if image.mode in ("P", "PA") and (palette := image.getpalette()):
        return palette[0::3] == palette[1::3] == palette[2::3]
    return image.mode in ("1", "L", "LA")
