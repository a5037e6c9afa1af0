"""Reading NIfTI and DICOM scans, in their own units and in one orientation."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from .._runtime.extras import import_extra
from ._raster import Raster, to_pixels
from ._request import Request

# As a radiologist sees them: slices from the head down, rows from the front, and the patient's
# right on the left.
_DIRECTIONS = "IPL"
_MOST_SPACING_RATIO = 10


def read_nifti(file: Path, request: Request) -> np.ndarray:
    image = import_extra("nibabel", "medical").load(file)
    shape = (*image.shape, 1, 1)[:3]
    with request.room_for(shape[0], shape[1], math.prod(image.shape[2:]), 8):
        values = image.dataobj.get_unscaled() if request.raw else np.asarray(image.dataobj)
        return _turned(values.reshape(*shape, -1), image.affine, request)


def read_dicom(files: Sequence[Path], request: Request) -> np.ndarray:
    """One file, or the files of one series."""
    pydicom = import_extra("pydicom", "medical")
    sets = sorted(map(pydicom.dcmread, files), key=lambda own: own.get("InstanceNumber") or 0)
    frames = [(own, index) for own in sets for index in range(int(own.get("NumberOfFrames") or 1))]
    with request.room_for(sets[0].Rows, sets[0].Columns, len(frames) * sets[0].SamplesPerPixel, 8):
        values = np.stack(
            [np.atleast_3d(_frame(pydicom.pixels, *at, request.raw)) for at in frames]
        )
        cosines = [
            _group(*at, "PlaneOrientationSequence").get("ImageOrientationPatient") for at in frames
        ]
        places = [_group(*at, "PlanePositionSequence").get("ImagePositionPatient") for at in frames]
        if not (all(cosines) and all(places)):
            return _turned(values, None, request)
        if np.ptp(np.array(cosines, float), axis=0).max() > 0.01:
            raise ValueError("a DICOM series in several planes; take out any scout images")
        across, down = np.reshape(cosines[0], (2, 3)).astype(float)
        heights = np.array(places, float) @ (normal := np.cross(across, down))
        is_placed = len(sets) > 1 or np.ptp(heights)
        affine = np.eye(4)
        # DICOM's first two coordinates run against NIfTI's.
        affine[:3, :3] = np.column_stack([normal, down, across]) * [[-1], [-1], [1]]
        return _turned(values[_even_slices(heights)] if is_placed else values, affine, request)


def _even_slices(heights: np.ndarray) -> np.ndarray:
    """The slices in their order, each repeated to fill the gap to the next."""
    gaps = np.diff(np.sort(heights))
    if gaps.max() >= _MOST_SPACING_RATIO * gaps.min():
        raise ValueError(
            "a DICOM series with several images in one place, or many missing; keep one echo or "
            "time, and all its slices"
        )
    return heights.argsort().repeat([*np.rint(gaps / gaps.min()).astype(int), 1])


def dicom_series(files: Sequence[Path]) -> dict[Path, list[Path]]:
    """The files of each folder's series of single slices, under the first of them."""
    series = defaultdict(list)
    for file in files:
        # Any other file, and any fault in it, is met when its turn comes.
        with suppress(Exception):
            own = import_extra("pydicom", "medical").dcmread(file, stop_before_pixels=True)
            if int(own.get("NumberOfFrames") or 1) == 1:
                series[file.parent, own.SeriesInstanceUID].append(file)
    return {members[0]: members for members in series.values()}


def _frame(pixels: Any, dataset: Any, index: int, raw: bool) -> np.ndarray:
    values = stored = pixels.pixel_array(dataset, index=index)
    if not raw and dataset.PhotometricInterpretation == "PALETTE COLOR":
        return pixels.apply_color_lut(stored, dataset)
    if not raw and dataset.PhotometricInterpretation == "MONOCHROME1":
        values = (0 if dataset.PixelRepresentation else 2**dataset.BitsStored) - 1.0 - stored
    if not raw:
        scaling = _group(dataset, index, "PixelValueTransformationSequence")
        values = pixels.apply_modality_lut(values, scaling)
    padding = dataset.get("PixelPaddingValue")
    return values if padding is None else np.where(stored == padding, np.nan, values)


def _group(dataset: Any, index: int, name: str) -> Any:
    """What holds a frame's tags: a functional group of an enhanced file, or else the file."""
    own = dataset.get("PerFrameFunctionalGroupsSequence", [])[index : index + 1]
    groups = *own, *dataset.get("SharedFunctionalGroupsSequence", [])
    return next((group[name][0] for group in groups if name in group), dataset)


def _turned(values: np.ndarray, affine: Any, request: Request) -> np.ndarray:
    """`values` have three axes in space, and one of channels. A single slice is an image."""
    if affine is not None:
        axes = import_extra("nibabel.orientations", "medical")
        turn = axes.ornt_transform(axes.io_orientation(affine), axes.axcodes2ornt(_DIRECTIONS))
        values = axes.apply_orientation(values, turn)
    if 1 in values.shape[:3]:
        return to_pixels(Raster(values.squeeze(values.shape.index(1)), 255), request)
    bands = values.transpose(1, 2, 0, 3).reshape(*values.shape[1:3], -1)
    return to_pixels(Raster(bands, 255, depth=len(values)), request)
