"""Reading raw pixels, as torch modules."""

from typing import Any

import numpy as np
import torch

from .._runtime.device import needs_float64
from .axes import Axes
from .channels import standardized, without_outliers

# In standard deviations.
_MOST_NARROW_OFFSET = 100


def own_tensor(array: Any, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """A copy, so that training the module cannot change the estimator."""
    return torch.from_numpy(np.array(array)).to(dtype)


class ChannelScaling(torch.nn.Module):
    """Imputes missing pixels and, with `scale`, standardises. Needs the statistics to act."""

    statistics: torch.Tensor | None

    def __init__(self, channels: dict[str, Any] | None, scale: bool) -> None:
        super().__init__()
        self.scale, statistics = scale, None
        self.drops_outliers = bool(np.any((channels or {}).get("drops_outliers")))
        if channels:
            # Pixels with a large offset need their own precision until it is taken off.
            has_offset = np.any(np.abs(channels["mean"]) > _MOST_NARROW_OFFSET * channels["scale"])
            is_wide = has_offset or needs_float64(channels["scale"].reshape(1, -1))
            is_wide = is_wide and np.result_type(channels["dtype"], np.float32) == np.float64
            fields = [channels[name] for name in ("mean", "scale", "low", "high")]
            statistics = own_tensor(fields, torch.float64 if is_wide else torch.float32)
        self.register_buffer("statistics", statistics)

    @property
    def is_wide(self) -> bool:
        return self.statistics is not None and self.statistics.dtype == torch.float64

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        if self.statistics is None:
            return images
        statistics = self.statistics.to(images.dtype).unbind()
        if self.scale:
            images = without_outliers(images, *statistics[2:]) if self.drops_outliers else images
            return standardized(images, *statistics)
        return torch.where(images.isnan(), statistics[0], images)


class ImageReader(torch.nn.Module):
    """From the samples of a fitted `ImageStep` to its images (n, channels, *sides)."""

    def __init__(self, step: Any, scale: bool) -> None:
        super().__init__()
        self.scaling, self.axes = ChannelScaling(step.channels_, scale), Axes(*step.axes_)

    def forward(self, samples: torch.Tensor) -> torch.Tensor:
        return self.scaling(self.axes.planes(samples))
