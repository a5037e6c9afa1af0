"""A fitted `ZCATransformer` as a torch module."""

from typing import Any

import torch

from .._pixels.modules import ChannelScaling, own_tensor
from ._local import LocalWhitening
from ._zca import Whitening


class Whitener(torch.nn.Module):
    mean: torch.Tensor
    weights: torch.Tensor
    gains: torch.Tensor

    def __init__(self, zca: Any) -> None:
        super().__init__()
        self.scaling = ChannelScaling(zca.channels_, zca.scale_channels_)
        self.image_shape = tuple(getattr(zca, "image_shape_", zca.input_shape_))
        self.is_local = zca.method_ == "local"
        self.register_buffer("mean", own_tensor(zca.mean_))
        self.register_buffer(
            "weights", own_tensor(zca.filter_ if self.is_local else zca.components_)
        )
        if self.is_local:
            self.channel_axis = zca.channel_axes_[0] + 1 if zca.channel_axes_ else None
        else:
            self.register_buffer("gains", own_tensor(zca.gains_))
            self.complement_gain, self.normalize = float(zca.complement_gain_), zca.normalize_

    def forward(self, samples: torch.Tensor) -> torch.Tensor:
        images = self.scaling(samples.reshape(-1, *self.image_shape)).to(self.weights.dtype)
        if not self.is_local:
            settings = self.gains, self.complement_gain, self.normalize
            whitened = Whitening(self.mean, self.weights, *settings).apply(images.flatten(1))
            return whitened.reshape(samples.shape)
        axis = self.channel_axis
        planes = images[:, None] if axis is None else images.movedim(axis, 1)
        columns = planes if planes.ndim == 4 else planes[..., None]
        whitened = LocalWhitening(self.mean, self.weights).apply(columns).reshape(planes.shape)
        return whitened.movedim(1, axis or 1).reshape(samples.shape)
