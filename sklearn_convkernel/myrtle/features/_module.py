"""A fitted `MyrtleRandomFeatures` as a torch module."""

import math
from functools import partial
from typing import Any

import torch

from ..._pixels.modules import ImageReader, own_tensor
from ._network_features import FEW_IMAGES, Differentiable, Networks, network_features
from ._torch_networks import run_in_one_piece
from ._windows import window_names

# ONNX Runtime has fast convolutions only for channels that come in such runs.
_CHANNELS_PER_GROUP, _NETWORKS_PER_RUN = 8, 16


class _Standardized(torch.nn.Module):
    """All but the networks themselves, which subclasses run."""

    mean: torch.Tensor
    scale: torch.Tensor

    def __init__(self, features: Any) -> None:
        super().__init__()
        self.reader = ImageReader(features, features.scale_channels_)
        self.input_scale, self.bias = features.input_scale_, features.bias_
        self.invariance = features.invariance_
        root = math.sqrt(features.n_networks_ * len(window_names(features.windows_)))
        for name, learned, plain in (("mean", features.mean_, 0), ("scale", features.scale_, 1)):
            values = [plain] * features.n_features_out_ if learned is None else learned
            self.register_buffer(name, own_tensor(values) * root)

    def forward(self, samples: torch.Tensor) -> torch.Tensor:
        outputs = self.run(self.reader(samples) / self.input_scale)
        return (outputs[:, : len(self.mean)] - self.mean) / self.scale

    def run(self, images: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError


class RandomNetworks(_Standardized):
    """Runs a block of networks at a time, so that few activations exist at once."""

    def __init__(self, features: Any) -> None:
        super().__init__(features)
        self.layout, self.windows = features.layout_, features.windows_
        self.n_networks, size = features.n_networks_, features._networks_per_block()
        self.block_size = size - size % _NETWORKS_PER_RUN or size
        self.n_layers, self.has_offsets = len(features._layers()), bool(features.offsets_)
        for depth in range(self.n_layers):
            self.register_buffer(f"filters{depth}", own_tensor(features.get_filters(depth)))
            if self.has_offsets:
                self.register_buffer(f"offsets{depth}", own_tensor(features.offsets_[depth]))

    def run(self, images: torch.Tensor) -> torch.Tensor:
        blocks = map(self._networks, range(0, self.n_networks, self.block_size))
        settings = self.bias, self.invariance, run_in_one_piece
        return torch.cat([network_features(images, block, *settings) for block in blocks], dim=1)

    def _networks(self, first: int) -> Networks:
        which = slice(first, first + self.block_size)
        filters, offsets = (
            [self.get_buffer(f"{kind}{depth}")[which] for depth in range(self.n_layers * used)]
            for kind, used in (("filters", True), ("offsets", self.has_offsets))
        )
        filters[1:] = map(_in_wide_groups, filters[1:])
        return Networks(filters, offsets, self.layout, self.windows)


def _in_wide_groups(filters: torch.Tensor) -> torch.Tensor:
    """A few networks at a time as one, whose filters are block diagonal."""
    count = math.gcd(len(filters), max(1, _CHANNELS_PER_GROUP // filters.shape[2]))
    is_own = torch.eye(count, dtype=filters.dtype, device=filters.device)
    blocks = filters.unflatten(0, (-1, count))[:, :, :, None] * is_own[:, None, :, None, None, None]
    return blocks.flatten(3, 4).flatten(0, 1)


class FusedNetworks(_Standardized):
    """Runs them on the transformer's own backend."""

    def __init__(self, features: Any) -> None:
        super().__init__(features)
        self.features, self.networks = features, dict[torch.device, Networks]()

    def run(self, images: torch.Tensor) -> torch.Tensor:
        backend, device = self.features._choose_backend()
        if device not in self.networks:
            self.networks[device] = self.features._networks(
                slice(0, self.features.n_networks_), device
            )
        run, together = partial(Differentiable.apply, backend), len(images) < FEW_IMAGES
        settings = self.bias, self.invariance, run, together
        return network_features(images.to(device), self.networks[device], *settings).to(
            images.device
        )
