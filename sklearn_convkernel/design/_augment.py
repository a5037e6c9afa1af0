"""Drawing a user's random changes of the training images."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch

from .._pixels.axes import Axes
from .._runtime.device import float_dtype
from .._runtime.generators import borrowed_generators, seed_generators
from .._runtime.lazy import Samples
from .._runtime.memory import HOST, require_memory
from .._runtime.precision import callers_precision
from .._sklearn.inputs import from_containers
from ._design import Design

# Clipping is reported once it shows in this share of a batch's images, each with this share of
# its values well outside 0 to 1. A crop of a dark corner can look like it now and then.
_CLIPPED_SHARE = 0.1
_LEAST_CLIPPED_IMAGES = 4


@dataclass(frozen=True)
class Augmenter:
    """With `may_crop`, the result is images (n, channels, height, width) of any size."""

    function: Callable[[torch.Tensor], Any]
    seed: int
    axes: Axes
    may_crop: bool
    name: str = "augment"

    @classmethod
    def before(cls, design: Design, samples: Samples, function: Any, seed: int) -> Self:
        """For preprocessed `samples`, on their way to the design's features."""
        try:
            axes = replace(design, preprocess=None).axes(np.asarray(samples[:1]))
        except ValueError as error:
            raise ValueError(
                f"augment needs images, and cannot tell the axes of samples of shape "
                f"{samples.shape[1:]}. Reshape X, or use features=MyrtleRandomFeatures() with its "
                "image_shape or data_format."
            ) from error
        return cls(function, seed, axes, hasattr(design.features, "for_shape"))

    def __call__(self, samples: np.ndarray, rows: np.ndarray, round_index: int) -> np.ndarray:
        """Augment the training `rows`. The draw depends on the row and the round alone."""
        require_memory(
            2 * samples.size * float_dtype(samples).itemsize,
            HOST,
            f"Augmenting a batch of {len(samples):,} images",
            "Lower batch_size.",
        )
        samples = samples.astype(float_dtype(samples), order="C")
        images = self.axes.planes(samples)
        result, n_clipped = None if self.may_crop else images, 0
        with borrowed_generators(), callers_precision():
            for index, row in enumerate(rows):
                seed_generators(self.seed, round_index, int(row))
                changed = self._apply(images[index])
                if result is None:
                    result = np.empty((len(images), *changed.shape), images.dtype)
                if changed.shape != result.shape[1:]:
                    raise ValueError(
                        f"{self.name} must return images of one shape; got {result.shape[1:]} and "
                        f"{changed.shape}. Crop to a fixed size. Only MyrtleRandomFeatures, or "
                        "other features= with for_shape, take another size than that of X."
                    )
                n_clipped += _is_clipped(images[index], changed)
                result[index] = changed
        if n_clipped >= max(_LEAST_CLIPPED_IMAGES, _CLIPPED_SHARE * len(rows)):
            raise ValueError(
                f"{self.name} forced pixels into the range 0 to 1, as torchvision's colour "
                "transforms do, so the training images no longer resemble those to be predicted. "
                "Pass X / 255, and do not whiten before such a transform."
            )
        return np.asarray(result) if self.may_crop else samples

    def _apply(self, image: np.ndarray) -> np.ndarray:
        changed = np.asarray(from_containers(self.function(torch.from_numpy(image).contiguous())))
        if changed.ndim != image.ndim or len(changed) != len(image) or not changed.size:
            raise ValueError(
                f"{self.name} takes and returns one tensor (channels, height, width). Given shape "
                f"{image.shape}, it returned shape {changed.shape}."
            )
        if not np.isfinite(changed).all():
            raise ValueError(f"{self.name} returned NaN or infinity. Pixels can be negative.")
        return changed


def _is_clipped(image: np.ndarray, changed: np.ndarray) -> bool:
    low, high = changed.min(), changed.max()
    meets_a_bound = 0 == low < high <= 1 or 0 <= low <= high == 1
    return bool(meets_a_bound and np.mean(np.abs(image - 0.5) > 0.55) > _CLIPPED_SHARE)
