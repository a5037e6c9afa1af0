"""What the steps from images to features share: reading images, in `fit` and after it."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin
from sklearn.utils.validation import check_is_fitted

from .._runtime.lazy import LazyRows, Samples
from .._sklearn.estimator import ArrayTransformer
from .._sklearn.inputs import check_same_shape, validate_samples
from .._sklearn.parameters import check_choice
from .axes import DATA_FORMATS, Axes, channel_axes
from .channels import find_channel_axes
from .channels_mixin import ChannelsMixin
from .one_image import warn_if_one_image


class ImageStep(ClassNamePrefixFeaturesOutMixin, ChannelsMixin, ArrayTransformer):
    image_shape: Sequence[int] | None
    data_format: str
    n_features_out_: int
    axes_: tuple[Any, ...]
    spatial_dims: ClassVar = 2

    @property
    def _n_features_out(self) -> int:
        return self.n_features_out_

    def _fit_shapes(self, X: Any, y: Any) -> tuple[np.ndarray, Samples]:
        """Returns the samples as given, and as (n, channels, height, width)."""
        check_choice("data_format", self.data_format, DATA_FORMATS)
        is_lazy = isinstance(X, LazyRows)
        samples = validate_samples(self, np.asarray(X[:1]) if is_lazy else X, reset=True)
        self.input_shape_ = samples.shape[1:]
        self.axes_ = tuple(self._find_axes(samples))
        images = LazyRows.of(X, self._as_measured) if is_lazy else self._as_measured(samples)
        if y is None and self.image_shape is None:
            warn_if_one_image(samples)
        self.image_shape_ = images.shape[1:]
        return samples, images

    def _read_images(self, X: Any) -> Any:
        """Images like those of `fit`, as (n, channels, height, width)."""
        if isinstance(X, LazyRows):
            return LazyRows.of(X, self._read_images)
        check_is_fitted(self)
        samples = validate_samples(self, X, reset=False)
        images = self._as_measured(samples)
        if images.shape[1:] != self.image_shape_:
            check_same_shape(self, samples.shape[1:], self.input_shape_)
            check_same_shape(self, images.shape[1:], self.image_shape_)
        self._check_pixels(images, self._unit_matters())
        return images

    def _unit_matters(self) -> bool:
        return True

    def _as_measured(self, samples: np.ndarray) -> np.ndarray:
        is_as_in_fit = samples.shape[1:] == self.input_shape_
        return (Axes(*self.axes_) if is_as_in_fit else self._find_axes(samples)).planes(samples)

    def _find_axes(self, samples: np.ndarray) -> Axes:
        return Axes.of(samples, self.image_shape, self.data_format, self.spatial_dims)


def scaled_axes(images: Samples, invariance: str | None) -> tuple[int, ...]:
    """The axes of images (n, c, h, w) that index channels: the first, and those of a signal."""
    axes = find_channel_axes(images, "channels_first")
    # Lines that are scaled apart would break an exact invariance, so then only unlike ones are.
    if axes == (0,) and images.shape[1] == 1 and invariance is None:
        return tuple(1 + axis for axis in channel_axes(images.shape[2:], "auto")) or axes
    return axes
