"""Reading a boosted estimator's samples: missing pixels, outliers and units.

This package's steps handle those themselves. Before other steps, or none, the estimator does.
"""

from typing import Any

import numpy as np

from .._pixels.axes import unflatten
from .._pixels.channels import find_channel_axes
from .._pixels.channels_mixin import ChannelsMixin, has_missing
from .._pixels.pixel_checks import warn_of_outliers, warn_of_unlike_scales
from .._runtime.device import float_dtype
from .._runtime.memory import HOST, require_memory
from .._sklearn.formats import VersionedEstimator
from .._sklearn.inputs import check_same_shape, validate_samples

_WAY_OUT = "set preprocess=ZCATransformer()"


class BoostedInput(ChannelsMixin, VersionedEstimator):
    def _first_step(self) -> Any:
        return _first(self.preprocess, self.features, self.kernel)

    def _fit_pixels(self, samples: np.ndarray, earlier_channels: Any) -> np.ndarray:
        """The training samples, with missing pixels imputed unless the first step will do that."""
        step = self._first_step()
        is_ours = isinstance(step, ChannelsMixin)
        images = unflatten(samples, step.image_shape if is_ours else None)
        self.channels_ = earlier_channels
        if self.channels_ is None:
            # An augmentation can come before our own step, and would spread the NaN.
            augments_first = self.augment is not None and self.preprocess is None
            if not (augments_first and has_missing(images) if is_ours else images.ndim > 2):
                return samples
            axes = find_channel_axes(images, getattr(step, "data_format", "auto"))
            channels = self._fit_channels(images, axes)
            if isinstance(step, str):
                warn_of_outliers(images, channels, _WAY_OUT)
                if len(axes) == 1:
                    warn_of_unlike_scales(channels, _WAY_OUT)
        return self._impute(images).reshape(samples.shape)

    def _read(self, X: Any) -> np.ndarray:
        step = _first(self.preprocess_, self.features_, self.kernel_)
        samples = validate_samples(self, X, reset=False, first_step=step)
        if isinstance(step, ChannelsMixin):
            if step is self.kernel_:
                check_same_shape(self, samples.shape[1:], self.input_shape_)
            return samples
        if self.channels_ is not None or (self.preprocess_ is None and self.features_ is None):
            check_same_shape(self, samples.shape[1:], self.input_shape_)
        if samples.ndim > 2:
            self._check_pixels(samples)
        return self._impute(samples)

    def _impute(self, images: np.ndarray) -> np.ndarray:
        if self.channels_ is None or not has_missing(images):
            return images
        require_memory(2 * images.nbytes, HOST, "Imputing missing pixels", f"Instead, {_WAY_OUT}.")
        means = self.channels_["mean"].astype(float_dtype(images))
        return np.where(np.isnan(images), means, images)


def _first(*steps: Any) -> Any:
    return next(step for step in steps if step is not None)
