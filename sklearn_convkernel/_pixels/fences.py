"""Telling a channel's ordinary values from its outliers."""

import numpy as np

_ENOUGH_PIXELS = 4096
# The share of the pixels that is trimmed from each end to find the bulk of the values.
_TRIMMED_SHARE = 0.02
# No level counts more often than this, so neither a blank background nor a fill value is the bulk.
_MOST_LEVEL_WEIGHT = 256
# Values this many times the bulk's range away are outliers, even if every image has one.
_MOST_DYNAMIC_RANGE = 1000
# Isolated pixels are outliers once they reach this many times as far as contiguous ones.
_MOST_SPECKLE = 10
_FEWEST_TO_DESPECKLE = 16
# Where outliers are signal, a few levels that lie this many times further out are still none.
_FEW_LEVELS, _GAP = 3, 4


def fences(images: np.ndarray, levels: np.ndarray, counts: np.ndarray) -> tuple[float, float]:
    """Limits that hold the bulk of the values, and the extremes that a typical image reaches.

    `images` is one channel (n, height, width), and the others are what `count_levels` gives for it.
    """
    values = images.reshape(len(images), -1)
    first, last = _bulk(levels, counts)
    if first >= last:
        first, last = levels[0], levels[-1]
    if values.shape[1] >= _FEWEST_TO_DESPECKLE:
        smooth_first, smooth_last = _bulk(*count_levels(_despeckled(values)))
        if last - first > _MOST_SPECKLE * (smooth_last - smooth_first) > 0:
            first, last = smooth_first, smooth_last
    span = last - first
    below = _margin(first - images, first - levels[0], span)
    return first - below, last + _margin(images - last, levels[-1] - last, span)


def signal_fences(levels: np.ndarray, low: float, high: float) -> tuple[float, float]:
    """Limits that hold every level which a chain of small steps joins to `low` and `high`.

    Only a few stand apart at the end of such a chain, as a hot pixel's level or a fill value does.
    """
    centre = (low + high) / 2

    def reach(distances: np.ndarray) -> float:
        chain = np.append((high - low) / 2, np.sort(distances[distances > (high - low) / 2]))
        last = chain[-1 - _FEW_LEVELS - len(chain) // 100 :]
        gaps = np.flatnonzero(last[1:] > _GAP * last[:-1])
        return _GAP * float(last[gaps[0] if gaps.size else -1])

    return centre - reach(centre - levels), centre + reach(levels - centre)


def count_levels(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values of images (n, pixels), and how often a sample has each."""
    known = thinned(values)
    if known.size < values.size:
        known = np.column_stack([known, *extremes(values)])
    known = known[~np.isnan(known)]
    return np.unique(known if known.size else [0.0], return_counts=True)


def extremes(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest known value of each image."""
    axes = tuple(range(1, values.ndim))
    return np.fmin.reduce(values, axis=axes), np.fmax.reduce(values, axis=axes)


def thinned(values: np.ndarray) -> np.ndarray:
    """Of large images (n, pixels), a share of the pixels."""
    return values[:, :: max(1, values.shape[1] // _ENOUGH_PIXELS) | 1]


def _bulk(levels: np.ndarray, counts: np.ndarray) -> tuple[float, float]:
    cap = np.clip(counts.sum() // 64, 1, _MOST_LEVEL_WEIGHT)
    ranks = np.minimum(counts, cap).cumsum()
    trimmed = min(max(_TRIMMED_SHARE * ranks[-1], 2 * cap), ranks[-1] / 4)
    first = ranks.searchsorted(trimmed, side="right")
    return levels[first], levels[ranks.searchsorted(ranks[-1] - trimmed)]


def _despeckled(values: np.ndarray) -> np.ndarray:
    """The medians of runs of three pixels."""
    left, middle, right = (thinned(values[:, at : values.shape[1] - 2 + at]) for at in range(3))
    return np.clip(middle, np.minimum(left, right), np.maximum(left, right))


def _margin(excesses: np.ndarray, extreme: float, span: float) -> float:
    """The room past one end of the bulk. Sources on a dark sky are signal, and need it."""

    def reach(images: np.ndarray) -> float:
        peaks = np.fmax.reduce(images, axis=(1, 2))
        # A hot pixel or a fill value is the extreme level itself.
        credible = peaks[(peaks < extreme) & (peaks < _MOST_DYNAMIC_RANGE * span)]
        return max(span, 3 * np.median(credible)) if credible.size else span

    if (of_pixels := reach(excesses)) <= _MOST_SPECKLE * span:
        return of_pixels
    # A source covers 2x2 pixels, and a cosmic ray does not.
    eroded = np.minimum(excesses[:, 1:], excesses[:, :-1]) if excesses.shape[1] > 1 else excesses
    eroded = np.minimum(eroded[..., 1:], eroded[..., :-1]) if eroded.shape[2] > 1 else eroded
    of_blocks = reach(eroded)
    return of_pixels if of_pixels <= _MOST_SPECKLE * of_blocks else of_blocks
