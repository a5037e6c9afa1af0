"""Reading the PNG, AVIF, JPEG 2000 and Netpbm files whose depth or bands Pillow would cut."""

import struct
from typing import BinaryIO

import numpy as np
from PIL import Image

from ._photos import exif_orientation, read_photo
from ._raster import Raster, to_pixels
from ._request import Request

JPEG2000_CODESTREAM = b"\xff\x4f\xff\x51"


def read_deep_png_or_avif(stream: BinaryIO, request: Request) -> np.ndarray:
    from imagecodecs import avif_decode, png_decode

    is_png = (content := stream.read()).startswith(b"\x89PNG")
    # No decoder gives the number of bits.
    flags = 0 if is_png else content.partition(b"av1C")[2][2]
    if not (is_png or flags & 0x40):
        return read_photo(stream, request)
    with Image.open(stream) as image, request.room_for(image.height, image.width, 4, 2):
        values = np.atleast_3d(png_decode(content) if is_png else avif_decode(content, index=0))
        # libpng makes a band out of a colour key.
        values = (
            values[..., : len(image.getbands())]
            if request.raw and "transparency" in image.info
            else values
        )
        bits, turn = 16 if is_png else 12 if flags & 0x20 else 10, exif_orientation(image)
        raster = Raster(values, 2**bits - 1, has_alpha=values.shape[2] in (2, 4), orientation=turn)
        return to_pixels(raster, request)


def read_jpeg2000(stream: BinaryIO, request: Request) -> np.ndarray:
    from imagecodecs import jpeg2k_decode

    header = (content := stream.read()).partition(JPEG2000_CODESTREAM)[2][:39].ljust(39, b"\0")
    right, bottom, left, top, n_bands, depth = struct.unpack(">4x4I16xHB", header)
    is_signed, bits = depth >> 7, (depth & 0x7F) + 1
    if bits <= 8 and not is_signed and n_bands in (1, 3):
        return read_photo(stream, request)
    # OpenJPEG decodes into 32-bit integers.
    with request.room_for(bottom - top, right - left, n_bands, 4):
        values = np.atleast_3d(jpeg2k_decode(content, planar=False))
        # As in Pillow, fewer bits are shifted up to fill 8 or 16.
        filled = 8 if bits <= 8 else 16
        return to_pixels(Raster(values, (2**filled - 1) / 2 ** max(0, filled - bits)), request)


def read_netpbm(stream: BinaryIO, request: Request) -> np.ndarray:
    from netpbmfile import NetpbmFile

    file = NetpbmFile(stream)
    # Pillow stretches the levels to 255, which is right for 8 bits unless they are wanted raw.
    if file.maxval <= 255 and not request.raw:
        return read_photo(stream, request)
    with request.room_for(file.height, file.width, file.depth * file.frames, 8):
        try:
            values = file.asarray().reshape(-1, file.height, file.width, file.depth)[0]
        except ValueError:
            raise ValueError("a damaged or truncated Netpbm file") from None
        return to_pixels(Raster(values, file.maxval), request)
