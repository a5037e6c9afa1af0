"""Reading a TIFF's bands, with what its tags say of colour and of missing pixels."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ._gdal import nodata_values, scales_and_offsets, sidecar_mask
from ._photos import read_photo
from ._raster import Raster, to_pixels, usual_full_scale
from ._request import Request
from ._tiff_layout import find_image, named_axes, open_tiff, pages_of, read_bands

_PHOTOMETRIC_TAG, _ORIENTATION_TAG, _INK_SET_TAG = 262, 274, 332
_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB, _PALETTE, _MASK, _CMYK, _YCBCR, _CIELAB = *range(7), 8
_OLD_JPEG, _JPEG, _LERC = 6, 7, 34887
_INTERLEAVED, _UNASSOCIATED_ALPHA, _FAX = 1, 2, (2, 3, 4)


def read_tiff(stream: BinaryIO, request: Request) -> np.ndarray:
    with open_tiff(stream, request) as tiff:
        parts, masks = find_image(tiff)
        page, (height, width) = parts[0].keyframe, _common_sides(parts, request)
        n_bands = sum(math.prod(part.shape) for part in parts) // (height * width)
        if _is_photo_for_pillow(page, n_bands) and not masks and not request.raw:
            return read_photo(stream, request)
        with request.room_for(height, width, n_bands, page.dtype.itemsize):
            hidden = _joined(masks, request) if masks else sidecar_mask(Path(stream.name))
            raster, axes = _read_raster(parts, hidden, request), named_axes(parts[0], request)
            depth = parts[0].shape[axes.index("Z")] if "Z" in axes else 1
            depth = len(parts) * depth if request.depth or depth > 1 else 1
            return to_pixels(replace(raster, depth=depth), request)


def _common_sides(parts: list[Any], request: Request) -> tuple[int, ...]:
    if any(part.dtype is None or 0 in part.shape or not part.shape for part in parts):
        raise ValueError("a damaged TIFF, or one with an unknown type of sample")
    sides = [tuple(at.shape[named_axes(at, request).index(name)] for name in "YX") for at in parts]
    kinds = {
        (own, part.dtype, part.keyframe.bitspersample, part.keyframe.photometric)
        for own, part in zip(sides, parts, strict=True)
    }
    if len(kinds) > 1:
        raise ValueError(
            "a TIFF whose pages differ in size or type, and so are not the bands of one image; "
            "save each in a file of its own"
        )
    return sides[0]


def _is_photo_for_pillow(page: Any, n_bands: int) -> bool:
    """tifffile converts none of these encodings to RGB."""
    is_encoded = page.photometric in (_YCBCR, _CIELAB) and not _is_decoded_to_rgb(page)
    is_photo = n_bands == 3 and page.bitspersample == 8 and page.planarconfig == _INTERLEAVED
    return is_photo and (is_encoded or page.compression == _OLD_JPEG)


def _is_decoded_to_rgb(page: Any) -> bool:
    return page.compression == _JPEG and page.planarconfig == _INTERLEAVED and not page.extrasamples


def _read_raster(parts: list[Any], mask: np.ndarray | None, request: Request) -> Raster:
    page = parts[0].keyframe
    nodata = nodata_values(page)
    if nodata:
        page.nodata = nodata[0]  # what tifffile fills the absent tiles of a sparse file with
    if page.compression == _LERC:
        _refuse_lerc_masks(parts)
    values = _joined(parts, request)
    missing = np.isin(values, nodata, kind="sort") if nodata else None
    if (
        page.is_geotiff
        and page.extrasamples == (_UNASSOCIATED_ALPHA,)
        and values.shape[2] in (2, 4)
    ):
        # Infrared often has this tag too, and stays a band.
        mask = values[..., -1:] if mask is None else mask
        if (values[..., -1] % usual_full_scale(values.dtype) == 0).all() and not request.raw:
            values, missing = values[..., :-1], None if missing is None else missing[..., :-1]
    if mask is not None:
        if (hidden := mask == 0).shape not in (values.shape, (*values.shape[:2], 1)):
            raise ValueError("a TIFF whose mask does not match its image; remove the mask")
        missing = np.broadcast_to(hidden, values.shape) if missing is None else missing | hidden
    scales, offsets = factors = scales_and_offsets(page, values.shape[2])
    full_scale = usual_full_scale(values.dtype)
    if (np.any(scales != 1) or offsets.any()) and not request.raw:
        # Whole factors leave counts, and any others a quantity, as if it were stored so.
        wide = np.promote_types(values.dtype, np.float32)
        values, full_scale = (
            (values * scales + offsets).astype(wide),
            1 if (factors % 1).any() else full_scale,
        )
    if values.dtype.kind == "c":
        values = np.stack([values.real, values.imag], axis=3).reshape(*values.shape[:2], -1)
        missing = None if missing is None else missing.repeat(2, axis=2)
    elif values.dtype.kind == "b":
        values = values.astype(np.uint8)

    # tifffile has stretched samples of unlike depths, as in RGB565, to 8 bits.
    bits, white = 8 if np.ndim(page.bitspersample) else page.bitspersample, None
    full_scale = 2**bits - 1 if bits < 8 else full_scale
    # As in libtiff, only a fax is white at 0 without saying so.
    if page.photometric == _MIN_IS_WHITE and (
        _PHOTOMETRIC_TAG in page.tags or page.compression in _FAX
    ):
        white = 2**bits - 1 if values.dtype.kind == "u" and bits <= 16 else full_scale
    if not request.raw and _needs_conversion(page):
        values, full_scale = _to_rgb(values, full_scale, parts)
        if missing is not None:
            missing = np.broadcast_to(missing.any(axis=2, keepdims=True), values.shape)
    orientation = page.tags.valueof(_ORIENTATION_TAG)
    return Raster(values, full_scale, missing, white, orientation=orientation)


def _joined(parts: list[Any], request: Request) -> np.ndarray:
    arrays = [read_bands(part, request) for part in parts]
    return arrays[0] if len(arrays) == 1 else np.dstack(arrays)


def _refuse_lerc_masks(parts: list[Any]) -> None:
    """LERC keeps NaN in a mask of its own, and tifffile returns those pixels as zeros."""
    from imagecodecs import lerc_decode

    for page in pages_of(parts):
        for data, _ in page.parent.filehandle.read_segments(page.dataoffsets, page.databytecounts):
            if data and (valid := lerc_decode(data, masks=True)[1]) is not None and not valid.all():
                raise ValueError(
                    "a LERC-compressed TIFF with missing pixels, which cannot be located; save it "
                    "with deflate or zstd compression"
                )


def _needs_conversion(page: Any) -> bool:
    if page.photometric == _YCBCR:
        return page.samplesperpixel > 1 and not _is_decoded_to_rgb(page)
    if page.photometric == _CMYK:
        # Other sets of inks are simply bands.
        n_inks = page.samplesperpixel - len(page.extrasamples)
        return n_inks == 4 and page.tags.valueof(_INK_SET_TAG, 1) == 1
    return page.photometric not in (_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB, _MASK)


def _to_rgb(values: np.ndarray, full_scale: int, parts: list[Any]) -> tuple[np.ndarray, int]:
    """Each page's colours followed by its extra bands, and the full scale of the result."""
    page = parts[0].keyframe
    pixels = values.reshape(*values.shape[:2], -1, page.samplesperpixel)
    if page.photometric == _PALETTE and page.samplesperpixel == 1:
        colours = _palette(parts, values.dtype)
        converted, full_scale = colours[values], usual_full_scale(colours.dtype)
    elif page.photometric == _CMYK:
        light = full_scale - pixels[..., :4].astype(np.promote_types(values.dtype, np.float32))
        rgb = light[..., :3] * (light[..., 3:] / full_scale)
        rgb = np.rint(rgb).astype(np.uint8) if values.dtype == np.uint8 else rgb
        converted = np.concatenate([rgb, pixels[..., 4:]], axis=3)
    else:
        raise ValueError(
            f"a TIFF whose colours ({getattr(page.photometric, 'name', page.photometric)}) cannot "
            "be converted in this layout; save it as RGB, or set raw=True for its stored bands"
        )
    return converted.reshape(*values.shape[:2], -1), full_scale


def _palette(parts: list[Any], index_type: np.dtype) -> np.ndarray:
    """The colour of each index: one band if all are grey, or else three."""
    colours = parts[0].keyframe.colormap
    pages = (page.aspage() for page in pages_of(parts))
    if colours is None or not all(np.array_equal(page.colormap, colours) for page in pages):
        raise ValueError(
            "a TIFF without one palette for all its pages; save it as RGB, or set raw=True for "
            "its indices"
        )
    # Palettes have 16 bits, though some writers fill only the low 8.
    if (is_narrow := colours.max() < 256) or index_type == np.uint8:
        colours = (colours if is_narrow else colours >> 8).astype(np.uint8)
    return colours[:1].T if (colours == colours[0]).all() else colours.T
