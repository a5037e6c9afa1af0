"""What every estimator that reads pixels does with their channels, in `fit` and after it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from .._runtime.lazy import Samples
from .._sklearn.parameters import check_choice
from .channels import OUTLIERS, Channels, measure_channels
from .pixel_checks import warn_of_fill_values, warn_of_other_unit

# With fewer training images, little is known of what an ordinary image looks like.
_FEWEST_FOR_UNIT_CHECK = 8

_is_trusted = ContextVar("is_trusted", default=False)


@contextmanager
def trusted_pixels(are_trusted: bool = True) -> Iterator[None]:
    """No warnings, for images that were changed on purpose, or steps that are only tried."""
    token = _is_trusted.set(are_trusted or _is_trusted.get())
    try:
        yield
    finally:
        _is_trusted.reset(token)


class ChannelsMixin:
    """Keeps the statistics as a plain dict, so that a pickle names no private class."""

    channels_: dict[str, Any] | None

    def _fit_channels(self, images: Samples, axes: tuple[int, ...]) -> Channels:
        check_choice("outliers", outliers := getattr(self, "outliers", "compress"), OUTLIERS)
        channels = measure_channels(images, axes, outliers)
        if not _is_trusted.get():
            warn_of_fill_values(images, channels)
        self.channels_ = channels._asdict() | {"dtype": images.dtype.name, "n_images": len(images)}
        return channels

    def _as_measured(self, samples: np.ndarray) -> np.ndarray:
        """A view of the samples, against which the statistics broadcast."""
        return samples

    def _filled(self, samples: np.ndarray) -> np.ndarray:
        """A copy with the channel's mean in each missing pixel."""
        images, channels = self._as_measured(filled := samples.copy()), self.channels_ or {}
        np.copyto(images, channels["mean"], "unsafe", np.isnan(images))
        return filled

    def _channels(self) -> Channels | None:
        """None for a model that has no statistics, as one saved in format 1."""
        return None if self.channels_ is None else _as_channels(self.channels_)

    def _check_pixels(self, images: np.ndarray, unit_matters: bool = True) -> None:
        if (fitted := self.channels_) is None:
            if has_missing(images):
                raise ValueError(
                    f"X has missing pixels, and this {type(self).__name__} has no channel means "
                    "to impute them with, since an earlier release fitted it. Fit it again."
                )
        elif (
            unit_matters and fitted["n_images"] >= _FEWEST_FOR_UNIT_CHECK and not _is_trusted.get()
        ):
            warn_of_other_unit(self, images, _as_channels(fitted), fitted["dtype"])


def _as_channels(fitted: dict[str, Any]) -> Channels:
    return Channels(*(fitted[name] for name in Channels._fields))


def has_missing(images: np.ndarray) -> bool:
    return images.dtype.kind == "f" and bool(np.isnan(images.min()))
