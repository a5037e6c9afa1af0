"""A fitted `VolumeFeatures` as a torch module."""

from typing import Any

import torch

from .._pixels.axes import Axes
from .._pixels.modules import ChannelScaling, own_tensor
from ._views import count_views, pooled, views_along


class PooledViews(torch.nn.Module):
    """From samples to features. `of_views` has a module, or any function, for each axis."""

    mean: torch.Tensor
    scale: torch.Tensor

    def __init__(self, step: Any, of_views: Any) -> None:
        super().__init__()
        self.axes, self.of_views, self.n_slabs = Axes(*step.axes_), of_views, step.n_slabs_
        self.extremes = step.extremes_
        self.pooling = step.keep_depth_, step.sides_are_alike_
        self.imputing = ChannelScaling(step.channels_, scale=False)
        self.register_buffer("mean", own_tensor(step.mean_))
        self.register_buffer("scale", own_tensor(step.scale_))

    def forward(self, samples: torch.Tensor) -> torch.Tensor:
        parts = [part for axis in self.parts(self.volumes(samples)) for part in axis]
        return (torch.cat(parts, dim=1) - self.mean) / self.scale

    def volumes(self, samples: torch.Tensor) -> torch.Tensor:
        """As (n, c, d, h, w), imputed and in standard units. Outliers are left to the views."""
        channels, depth, height, width = self.axes.planes_shape
        tall = self.imputing(self.axes.planes(samples).reshape(-1, channels, depth * height, width))
        mean, scale = self.imputing.get_buffer("statistics")[:2].to(tall.dtype)
        return ((tall - mean) / scale).float().unflatten(2, (depth, height))

    def parts(self, volumes: torch.Tensor) -> list[list[torch.Tensor]]:
        features = [
            of_views(views_along(volumes, axis, self.n_slabs, self.extremes)).unflatten(
                0, (-1, count_views(volumes.shape[2 + axis], self.n_slabs))
            )
            for axis, of_views in enumerate(self.of_views)
        ]
        return pooled(features, *self.pooling)
