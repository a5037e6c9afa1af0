"""What the random features and the exact kernel share: their settings, and the scale of images."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from scipy.linalg import norm

from .._pixels.image_step import ImageStep, scaled_axes
from .._pixels.pixel_checks import warn_of_outliers
from .._runtime.lazy import Samples, rows_per_part
from .._runtime.memory import spans
from .._runtime.progress import Verbose
from .._sklearn.parameters import check_choice, check_n_jobs, check_number, check_verbose
from ._backends import choose_path
from ._views import INVARIANCES


class BaseMyrtle(ImageStep):
    _subject: ClassVar[str]
    architecture: str | Sequence[int | str]
    bias: float
    scale_channels: bool | str
    invariance: str | None
    backend: str
    precision: str
    device: str
    n_jobs: int | None
    verbose: Verbose

    def _fit_images(self, X: Any, y: Any) -> tuple[np.ndarray, Samples]:
        """Note the images' shape and scale. Returns them as given, and as (n, c, h, w)."""
        check_number("bias", self.bias, allow_zero=True)
        check_choice("invariance", self.invariance, INVARIANCES)
        check_choice("scale_channels", self.scale_channels, ("auto", True, False))
        check_n_jobs(self.n_jobs)
        check_verbose(self.verbose)
        self._choose_path()
        samples, images = self._fit_shapes(X, y)
        self.invariance_ = self.invariance
        self._fit_scaling(images)
        return samples, images

    def _fit_scaling(self, images: Samples) -> None:
        channels = self._fit_channels(images, scaled_axes(images, self.invariance))
        self.scale_channels_ = bool(
            self.bias if self.scale_channels == "auto" else self.scale_channels
        )
        self.bias_ = float(self.bias)
        if not self.scale_channels_:
            warn_of_outliers(images, channels, "set scale_channels=True")
            self.bias_ *= root_mean_square(images)

    def _unit_matters(self) -> bool:
        return self.scale_channels_ or bool(self.bias_)

    def _choose_path(self) -> tuple[bool, torch.device]:
        return choose_path(self._subject, self.backend, self.precision, self.device)


def root_mean_square(samples: Samples) -> float:
    """In one pass, and with no square that could overflow."""
    length = 0.0
    for rows in spans(len(samples), rows_per_part(samples) // 8):
        values = np.asarray(samples[rows]).astype(np.float64, order="C").ravel()
        length = math.hypot(length, norm(np.nan_to_num(values, copy=False), check_finite=False))
    return length / math.sqrt(math.prod(samples.shape))
