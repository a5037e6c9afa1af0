"""A model's fitted steps and kernel: the way from samples to features and kernel values."""

import copy
import warnings
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch

from .._pixels.axes import Axes
from .._pixels.channels_mixin import has_missing
from .._runtime.device import float_dtype, resolve_device
from .._runtime.lazy import LazyRows, Samples, is_memory_map
from .._runtime.memory import HOST, own_free_bytes
from .._sklearn.steps import TRANSFORMS, checked_kernel, image_layout, unfrozen
from ..training._set import TrainingSet
from ._feature_matrix import FeatureMatrix
from ._kernels import FunctionKernel, NamedKernel
from ._plan import USER_KERNELS, FreeMemory, defers_preprocessing
from ._sources import Source

_VALUES_PER_CALL = 2**26
STEPS = ("preprocess", "features", "kernel")
# Two fits of a step are compared on this many rows, up to these shares of a spread and of a value.
_PROBE_ROWS, _TOLERANCE, _ROUNDING = 32, 1e-4, 1e-6


@dataclass(frozen=True)
class Design:
    """`settings` are the owner's `device`, `n_jobs` and `verbose`, which the steps follow.

    Features are rounded to int8 if there is an `int8_origin`, which is first taken off them.
    `channels` are the statistics by which the owner imputes pixels, if the first step does not.
    A dual model keeps the `pairs` of samples that define its penalty on `nuisances`.
    """

    settings: dict[str, Any]
    preprocess: Any
    features: Any
    kernel: Any
    degree: int
    coef0: float
    gamma: Any
    channels: dict[str, Any] | None
    int8_origin: np.ndarray | None = None
    nuisances: tuple[Any, ...] = ()
    pairs: dict[str, Any] | None = None

    @property
    def device(self) -> torch.device:
        return resolve_device(self.settings["device"])

    @property
    def source(self) -> Source | None:
        if self.features is None:
            return None
        is_checked = bool(self.step(self.preprocess).offers("_vouches_for_unit", *TRANSFORMS))
        return Source(self.features, self.settings, trusts_pixels=is_checked)

    @property
    def first_step(self) -> Any:
        return self.features if self.preprocess is None else self.preprocess

    @property
    def kernel_kind(self) -> str:
        """Its name, "function", or "estimator" for one that is fitted, as `MyrtleKernel` is."""
        if not callable(self.kernel):
            return self.kernel
        return "estimator" if hasattr(self.kernel, "fit") else "function"

    @property
    def has_user_kernel(self) -> bool:
        return self.kernel_kind in USER_KERNELS

    def has_images(self, shape: tuple[int, ...]) -> bool:
        return len(shape) > 1 or image_layout(self.preprocess, self.features)[0] is not None

    def axes(self, samples: np.ndarray) -> Axes:
        """As a fitted step has read them or, without one, by what the steps declare."""
        for step in map(unfrozen, (self.features, self.kernel)):
            if hasattr(step, "axes_") and step.input_shape_ == samples.shape[1:]:
                return Axes(*step.axes_)
        return Axes.of(samples, *image_layout(self.preprocess, self.features))

    def step(self, transformer: Any) -> Source:
        return Source(transformer, self.settings)

    def fitted(self, data: TrainingSet, augments: bool) -> tuple[Self, Samples]:
        """With clones of the steps that are fitted on `data`, and its preprocessed samples."""

        def fit(design: Self, name: str, samples: Samples) -> Self:
            if (step := getattr(design, name)) is None:
                return design
            fitted = self.step(step).fit(samples, data.y, data.seed, data.sample_weights)
            return replace(design, **{name: fitted})

        design = fit(self, "preprocess", data.X)
        design = fit(design, "features", samples := design.preprocessed(data.X, augments))
        if self.kernel_kind == "estimator":
            design = fit(design, "kernel", design.kernel_input(samples))
        elif hasattr(self.kernel, "get_params"):
            design = replace(design, kernel=copy.deepcopy(self.kernel))
        return design, samples

    def learns_from_labels(self, fitted: "Design", data: TrainingSet) -> bool:
        """As the steps declare or, for any that do not, as a fit on shuffled labels shows."""
        steps = [step for name in STEPS if hasattr(step := getattr(self, name), "fit")]
        fresh = (self.step(step) for step in steps if step is unfrozen(step))
        declared = [step.offers("learns_from_labels", "fit") for step in fresh]
        if any(declared) or None not in declared:
            return any(declared)
        shuffled = replace(data, y=np.random.RandomState(0).permutation(data.y))
        changed = np.flatnonzero((shuffled.y != data.y).reshape(len(data), -1).any(axis=1))
        if not len(changed):
            return False
        samples = data.X[changed[replace(data, y=data.y[changed]).sample_rows(_PROBE_ROWS, 0)]]
        own = fitted._probe(samples)
        try:
            with warnings.catch_warnings(action="ignore"):
                gaps = np.abs(own - self.fitted(shuffled, augments=False)[0]._probe(samples))
        except Exception:  # As when no feature is significant. Only the labels have changed.
            return True
        return bool(np.any(gaps > _TOLERANCE * np.ptp(own, axis=0) + _ROUNDING * np.abs(own)))

    def free_memory(self) -> FreeMemory:
        gpu = own_free_bytes(self.device) if self.device.type == "cuda" else None
        return FreeMemory(own_free_bytes(HOST), gpu)

    def preprocessed(self, samples: np.ndarray, augments: bool = False) -> Any:
        if self.preprocess is None:
            return samples
        transform = self.step(self.preprocess).transform
        n_bytes = samples.size * float_dtype(samples).itemsize
        source = self.source
        may_defer = self.kernel == "linear" and source and source.streams and source.reads_in_parts
        is_read_in_batches = augments or is_memory_map(samples)
        if may_defer and defers_preprocessing(n_bytes, is_read_in_batches, self.free_memory()):
            return LazyRows.of(samples, transform)
        return transform(samples)

    def training_features(self, samples: Samples, has_intercept: bool) -> FeatureMatrix:
        # An intercept, or a kernel of distances, makes the model blind to a shift of the features.
        centre = self.kernel in ("rbf", "laplacian") or (self.kernel == "linear" and has_intercept)
        verbose = self.settings["verbose"]
        features = FeatureMatrix.for_training(samples, self.source, centre, self.device, verbose)
        if self.int8_origin is None:
            return features
        return replace(features, origin=self.int8_origin, int8=True)

    def as_features(self, samples: np.ndarray) -> FeatureMatrix:
        """The preprocessed samples themselves, where a user's kernel hides its features."""
        if has_missing(samples):
            samples = unfrozen(self.kernel if self.features is None else self.features)._filled(
                samples
            )
        return FeatureMatrix(samples, None, samples[0].size, self.device, False)

    def named_kernel(self, features: FeatureMatrix, training: FeatureMatrix) -> NamedKernel:
        return NamedKernel(self.kernel, features, training, self.gamma, self.degree, self.coef0)

    def kernel_input(self, samples: np.ndarray) -> np.ndarray:
        """What a kernel function gets of preprocessed samples."""
        return self.source.whole(samples) if self.source else samples

    def function_kernel(self, left: np.ndarray, right: np.ndarray) -> FunctionKernel:
        if self.kernel_kind == "function":
            return FunctionKernel(checked_kernel(self.kernel), left, right, self.device)
        # It tiles its own work, so large calls give it a true time estimate.
        tile_shape = max(1, _VALUES_PER_CALL // len(right)), len(right)
        function = checked_kernel(self.step(self.kernel).call)
        return FunctionKernel(function, left, right, self.device, tile_shape)

    def _probe(self, samples: np.ndarray) -> np.ndarray:
        values = self.kernel_input(np.asarray(self.preprocessed(samples)))
        if self.kernel_kind == "estimator":
            values = self.step(self.kernel).call(values, values)
        return np.asarray(values, float)
