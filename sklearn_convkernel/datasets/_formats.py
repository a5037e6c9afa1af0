"""Choosing a file's reader by its first bytes, which are truer than its name."""

from pathlib import Path

import numpy as np

from ._deep_photos import JPEG2000_CODESTREAM, read_deep_png_or_avif, read_jpeg2000, read_netpbm
from ._litter import NIFTI_SUFFIXES
from ._photos import read_photo
from ._request import Request
from ._scans import read_dicom, read_nifti
from ._tiff import read_tiff

# The first bytes, the format's name, and a library that reads it. Pillow opens
# FITS and deep SGI, but changes their values.
_REFUSED: list[tuple[bytes | tuple[bytes, ...], str, str]] = [
    (b"SIMPLE  =", "FITS", "astropy"),
    (b"\x89HDF", "HDF5", "h5py"),
    ((b"CDF\x01", b"CDF\x02"), "NetCDF", "xarray"),
    ((b"\x01\xda\x00\x02", b"\x01\xda\x01\x02"), "16-bit SGI", "OpenImageIO"),
]
_SIGNATURE_BYTES = 132


def read_file(file: Path, request: Request) -> np.ndarray:
    """The file's pixels as (height, width, bands), with one band if it is grey, or a volume's."""
    with file.open("rb") as stream:
        head = stream.read(_SIGNATURE_BYTES)
        stream.seek(0)
        # DICOM's first 128 bytes are free, and scanners put a TIFF header there.
        if head[128:] == b"DICM":
            return read_dicom(request.series.get(file, [file]), request)
        for signature, name, library in _REFUSED:
            if head.startswith(signature):
                raise ValueError(
                    f"in {name} format, which is not read; read it with a library such as "
                    f"{library}, and pass the arrays to the estimator"
                )
        if head.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")):
            return read_tiff(stream, request)
        if file.name.lower().endswith(NIFTI_SUFFIXES):
            return read_nifti(file, request)
        is_deep_png = head.startswith(b"\x89PNG") and head[24:25] == b"\x10"
        if is_deep_png or head.startswith((b"ftypavif", b"ftypavis"), 4):
            return read_deep_png_or_avif(stream, request)
        if head.startswith((JPEG2000_CODESTREAM, b"\0\0\0\x0cjP  ")):
            return read_jpeg2000(stream, request)
        if head.startswith((b"P2", b"P3", b"P5", b"P6")):
            return read_netpbm(stream, request)
        return read_photo(stream, request)
