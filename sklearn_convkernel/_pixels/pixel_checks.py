"""Warnings about pixel values that would give a poor model or wrong predictions."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._runtime.lazy import Samples, rows_per_part
from .._runtime.memory import spans
from .channels import Channels, ImageSummary, by_channel, sample_images
from .fences import extremes, thinned

_CHECKED_IMAGES = 64
_FEWEST_PIXELS = 16
# From this many images on, it is no accident that nearly all of them are unusual in one way.
_BATCH = 16
_NEARLY_ALL = 0.75
# How many times fainter than a usual image, or farther from the mean than most, is another unit.
_FAINT, _FAINT_BATCH = 50, 12
_FAR, _FAR_BATCH = 8, 2
# A dark image has only the lowest few levels of its unit, and a rescaled one has many.
_MOST_DARK_LEVELS = 8
# As a share of the usual peak.
_CLEARLY_NEGATIVE = 0.25
_RARE = 0.1
# Distances from a fence, in units of the distance between the fences.
_FILL_DISTANCE, _RUINOUS_DISTANCE = 1, 30
_LEAST_FILL_SHARE = 0.01
_MOST_SCALE_RATIO = 20


def warn_of_other_unit(
    estimator: Any, images: np.ndarray, channels: Channels, fitted_dtype: str
) -> None:
    """Warn if the images, or some of them, seem to be in another unit than in `fit`."""
    if images[0].size < _FEWEST_PIXELS * channels.mean.size:
        return
    kept_dtype = images.dtype if images.dtype.name == fitted_dtype else None

    def warn(subject: str, index: int, values: np.ndarray, known: Channels) -> None:
        warnings.warn(
            f"{subject} seems to be in another unit than the images that "
            f"{type(estimator).__name__} was fitted on, so its results will be wrong. "
            f"{_name(index, channels)} runs from {np.nanmin(values):.4g} to "
            f"{np.nanmax(values):.4g}; in fit its mean was {known.mean:.4g} and its standard "
            f"deviation {known.scale:.4g}. Scale X as it was in fit, and mask any fill values.",
            stacklevel=5,
        )

    is_batch = len(images) >= _BATCH
    checked = sample_images(images, _CHECKED_IMAGES) if len(images) > 1 else images
    sample = list(_summarise(checked, channels))
    has_moved = is_batch and all(_has_moved_to_0_to_1(*each[1:]) for each in sample)
    for index, values, summary, known in sample:
        is_telling = is_batch and known.share_with_outliers < 1 - _NEARLY_ALL
        far = _are_far(
            values, summary, known, channels, kept_dtype, _FAR_BATCH if is_telling else _FAR
        )
        faint = _are_faint(values, summary.peaks, known, kept_dtype)
        if (far | faint).mean() >= _NEARLY_ALL or has_moved or _has_turned_negative(values, known):
            return warn("X", index, values, known)

    if len(images) == 1:
        return
    least, most = extremes(images)
    suspects = np.flatnonzero((least < channels.low.min()) | (most > channels.high.max()))
    suspects = suspects[np.argsort(-np.maximum(-1.0 * least, most)[suspects])[:_BATCH]]
    for index, values, summary, known in _summarise(images[suspects], channels):
        if (far := _are_far(values, summary, known, channels, kept_dtype, _FAR)).any():
            return warn(f"Image {suspects[far.argmax()]}", index, values[far.argmax()], known)


def _summarise(
    images: np.ndarray, channels: Channels
) -> Iterator[tuple[int, np.ndarray, ImageSummary, Channels]]:
    """For each channel that varied in fit: its number, values, summary and fitted statistics."""
    if len(images):
        fitted = map(Channels._make, zip(*channels.map(np.ravel), strict=True))
        pairs = zip(by_channel(images, channels.axes), fitted, strict=True)
        for index, (values, known) in enumerate(pairs):
            if known.low < known.high:
                yield (
                    index,
                    values,
                    ImageSummary.of(values, *known[:4]),
                    known,
                )


def _are_far(
    values: np.ndarray,
    summary: ImageSummary,
    known: Channels,
    channels: Channels,
    kept_dtype: np.dtype | None,
    factor: float,
) -> np.ndarray:
    far = summary.has_outliers & (summary.deviations > factor * known.most_deviation)
    # A bright image can reach the top of its unit, which its dtype or another channel may show.
    top = 255 if kept_dtype == np.uint8 else max(channels.high.max(), -channels.low.min())
    is_bright = (summary.most <= min(top, _FAINT * known.usual_peak)) & (summary.least >= known.low)
    if (far := far & ~is_bright).any():
        far[far] = [not _shows_a_source(image, known) for image in thinned(values[far])]
    return far


def _shows_a_source(values: np.ndarray, known: Channels) -> bool:
    """Another unit would also move the background, and a fill value has one level."""
    lower, middle, upper = np.nanquantile(values, [0.25, 0.5, 0.75])
    is_usual = (
        max(abs(middle - known.mean), (upper - lower) / 2) < _FAR_BATCH * known.most_deviation
    )
    outliers = values[(values < known.low) | (values > known.high)]
    return is_usual and known.low <= lower < upper <= known.high and len(np.unique(outliers)) > 1


def _are_faint(
    values: np.ndarray, peaks: np.ndarray, known: Channels, kept_dtype: np.dtype | None
) -> np.ndarray:
    has_same_steps = kept_dtype is not None and kept_dtype.kind != "f"
    factor = _FAINT_BATCH if len(peaks) >= _BATCH and not has_same_steps else _FAINT
    faint = (peaks > 0) & (peaks < min(known.usual_peak / factor, known.least_peak / 2))
    # A binary mask has few levels in any unit, and 0 to 1 in a new dtype is its usual rescaling.
    is_rescaled_mask = kept_dtype is None and peaks.max() <= 1
    return faint & (faint.any() and (is_rescaled_mask or _has_many_levels(values[faint])))


def _has_turned_negative(values: np.ndarray, known: Channels) -> bool:
    """As when images of 0 to 1 come standardised, or as -1 to 1. Noise takes fewer values there."""
    is_negative = thinned(values) < -_CLEARLY_NEGATIVE * known.usual_peak
    return bool(known.share_negative == 0 and is_negative.mean() > _RARE)


def _has_moved_to_0_to_1(values: np.ndarray, summary: ImageSummary, known: Channels) -> bool:
    is_new = known.share_in_0_to_1 < _RARE and known.share_negative > 1 / 2
    return bool(is_new and summary.are_in_0_to_1.all() and _has_many_levels(values))


def _has_many_levels(values: np.ndarray) -> bool:
    return len(np.unique(values)) > _MOST_DARK_LEVELS


def warn_of_fill_values(images: Samples, channels: Channels) -> None:
    """Compression takes care of a few outliers, but many of them hide the signal."""
    sample = by_channel(sample_images(images, 4 * _CHECKED_IMAGES), channels.axes)
    fences = zip(sample, channels.low.flat, channels.high.flat, strict=True)
    for index, (values, low, high) in enumerate(fences):
        reach = _FILL_DISTANCE * (high - low)
        far = values[(values < low - reach) | (values > high + reach)]
        if reach and len(far) > max(_FEWEST_PIXELS, _LEAST_FILL_SHARE * values.size):
            what = f"{far[0]:.9g}" if np.ptp(far) == 0 else f"{far.min():.4g} to {far.max():.4g}"
            warnings.warn(
                f"{_name(index, channels)} is {what} in {len(far) / values.size:.0%} of the "
                f"pixels, far outside its usual range of {low:.4g} to {high:.4g}. If they hold no "
                "data, set them to NaN, or mask them as with np.ma.masked_equal.",
                stacklevel=4,
            )
            return


def warn_of_outliers(images: Samples, channels: Channels, way_out: str) -> None:
    """For an estimator that takes the values as they are, where one can outweigh all others."""
    reach = np.where(channels.low < channels.high, channels.high - channels.low, np.inf)
    low, high = channels.low - _RUINOUS_DISTANCE * reach, channels.high + _RUINOUS_DISTANCE * reach
    found = []
    for rows in spans(len(images), rows_per_part(images) // 8):
        part = np.asarray(images[rows])
        if np.fmin.reduce(part, axis=None) < low.max() or np.fmax.reduce(part, None) > high.min():
            is_outlier = ((part < low) | (part > high)).reshape(len(part), -1)
            found += (rows.start + np.flatnonzero(is_outlier.any(axis=1))).tolist()
    # In a table, a column of large numbers would mark every row.
    if found and (len(images.shape) > 2 or len(found) < len(images) / 2):
        others = f" and {len(found) - 1:,} more hold" if found[1:] else " holds"
        warnings.warn(
            f"Sample {found[0]}{others} values so far from all the others that they would "
            f"dominate the fit. If they mark missing data, mask them. Otherwise, {way_out}.",
            stacklevel=4,
        )


def warn_of_unlike_scales(channels: Channels, way_out: str) -> None:
    scales = channels.scale[channels.low < channels.high]
    if scales.size and scales.max() > _MOST_SCALE_RATIO * scales.min():
        warnings.warn(
            f"The channels' standard deviations run from {scales.min():.3g} to {scales.max():.3g}, "
            f"so the kernel hardly sees the smaller ones. Scale them, or {way_out}.",
            stacklevel=4,
        )


def _name(index: int, channels: Channels) -> str:
    return f"Channel {index}" if len(channels.axes) == 1 else "The data"
