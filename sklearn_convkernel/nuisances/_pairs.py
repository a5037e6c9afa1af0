"""Drawing pairs of a training image and a changed copy of it."""

import math
import zlib
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from .._pixels.axes import Axes
from .._pixels.channels import find_channel_axes, measure_channels, sample_images, some_slices
from .._pixels.channels_mixin import has_missing
from .._runtime.threads import thread_pool
from ..design._augment import Augmenter
from ._kinds import KINDS

_PAIRS_OF_A_FUNCTION = 128
_IMAGES_TO_MEASURE = 128
_SMALL_IMAGE = 2**13
# With fewer training images than this, the pairs get fewer in proportion.
_IMAGES_FOR_ALL_PAIRS = 160


def check_nuisances(nuisances: Any) -> tuple[Any, ...]:
    """The kinds that the parameter names, or that "auto" may keep."""
    if isinstance(nuisances, str) and nuisances == "auto":
        return tuple(KINDS)
    is_list = isinstance(nuisances, list | tuple)
    kinds = () if nuisances is None else tuple(nuisances) if is_list else (nuisances,)
    for kind in kinds:
        if not (kind in KINDS if isinstance(kind, str) else callable(kind)) or isinstance(
            kind, type
        ):
            raise ValueError(
                f"nuisances must be 'auto', None, or a list of {', '.join(map(repr, KINDS))} and "
                f"functions of one image; got {kind!r}."
            )
    return kinds


class Pairs:
    """Pair `i` is the training row `rows[i]` under the change `kinds[kind_of[i]]`.

    A kind's draws are fixed, and do not depend on the other kinds. Named kinds that do not suit the
    images are left out.
    """

    def __init__(self, X: np.ndarray, kinds: Sequence[Any], axes: Axes) -> None:
        # Each line of a signal is a channel.
        if len(axes.shape) == 2 and (
            lines := find_channel_axes(X.reshape(-1, *axes.shape), "auto")
        ):
            axes = axes._replace(channel_axis=lines[0])
        self.X, self.axes = X, axes
        channels, *sides = axes.planes_shape
        self.kinds = [at for at in kinds if callable(at) or KINDS[at].suits(channels, sides)]
        share = min(1, len(X) / _IMAGES_FOR_ALL_PAIRS)
        full = (_PAIRS_OF_A_FUNCTION if callable(at) else KINDS[at].n_pairs for at in self.kinds)
        counts = [math.ceil(share * count) for count in full]
        functions = iter(range(len(counts)))
        self.seeds = [
            next(functions) if callable(at) else zlib.crc32(at.encode()) for at in self.kinds
        ]
        orders = (np.random.RandomState(seed).permutation(len(X)) for seed in self.seeds)
        self.rows = np.concatenate([np.arange(0), *map(np.resize, orders, counts)])
        self.kind_of = np.repeat(np.arange(len(counts)), counts)

    def __len__(self) -> int:
        return len(self.rows)

    def changed(self, pairs: slice) -> np.ndarray:
        """The changed samples of some pairs, laid out as X. Missing pixels stay missing."""
        # Integers with a large offset need float64.
        dtype, kind_of = np.promote_types(self.X.dtype, np.float32), self.kind_of[pairs]
        images = self.axes.planes(samples := self.X[self.rows[pairs]].astype(dtype, order="C"))
        draws = np.arange(len(self))[pairs] - self.kind_of.searchsorted(kind_of)
        gaps = {row: np.isnan(image) for row, image in enumerate(images) if has_missing(image)}
        for row, is_missing in gaps.items():
            np.copyto(images[row], self._levels[0], "unsafe", is_missing)
        # Small images would only take turns with the interpreter's lock.
        mapper = thread_pool(torch.get_num_threads()).map if images[0].size > _SMALL_IMAGE else map
        for index in np.unique(kind_of):
            kind, seed, own = self.kinds[index], self.seeds[index], kind_of == index
            if callable(kind):
                change = Augmenter(
                    kind, seed, Axes(images.shape[1:], 0, images.ndim - 2), False, "A nuisance"
                )
                images[own] = change(images[own], draws[own], 0)
                continue
            rows = np.flatnonzero(own)
            jobs = [images[row] for row in rows], [[seed, draws[row]] for row in rows]
            list(mapper(partial(self._change, kind), *jobs))
        for row, is_missing in gaps.items():
            # An image without any pixel has been reported already.
            images[row][is_missing & ~is_missing.all()] = np.nan
        return samples

    def _change(self, kind: str, image: np.ndarray, seed: list[int]) -> None:
        """In place. Outliers and constant channels stay as they are, and the result saturates."""
        _, scale, black, top = self._levels
        white = np.where(top > black, top - black, scale) / scale
        usual = (image.astype(float, order="C").clip(black, top) - black) / scale
        changed = KINDS[kind].change(usual, white, np.random.RandomState(seed))
        image += (changed.clip(0, white) - usual) * (scale * (top > black))

    @cached_property
    def _levels(self) -> tuple[np.ndarray, ...]:
        """Each channel's mean and deviation, and its darkest and brightest usual value."""
        sample = sample_images(some_slices(self.axes.planes(self.X)), _IMAGES_TO_MEASURE)
        known = measure_channels(sample, (0,))
        usual = np.where((sample >= known.low) & (sample <= known.high), sample, known.mean)
        black, top = (extreme(usual, axis=(0, 2, 3)) for extreme in (np.min, np.max))
        shape = -1, *[1] * self.axes.spatial_dims
        return tuple(at.reshape(shape) for at in (known.mean, known.scale, black, top))
