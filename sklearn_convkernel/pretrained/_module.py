"""From images to the statistics of a network's activations, as torch modules."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from threading import get_ident
from typing import Any

import torch
from torch.nn.functional import conv2d, interpolate
from torch.utils._pytree import tree_leaves

from .._pixels.modules import ImageReader, own_tensor


class Depths(torch.nn.Module):
    """Gives the pooled output of each of `layers`, and last the network's own, with no name."""

    mixing: torch.Tensor

    def __init__(
        self, network: Any, layers: Sequence[str], mixing: Any, width: int, size: tuple[int, ...]
    ) -> None:
        super().__init__()
        self.network, self.layers, self.size, self.width = network, layers, size, width
        self.register_buffer("mixing", own_tensor(mixing)[:, :, None, None])

    def forward(self, images: torch.Tensor) -> dict[str, list[torch.Tensor]]:
        """Each part is (images, columns), with the passes over an image's bands side by side."""
        n_passes = len(self.mixing) // self.width
        views = conv2d(images.to(self.mixing.dtype), self.mixing).to(self.mixing.dtype)
        views = views.reshape(-1, self.width, *images.shape[2:])
        if (sides := tuple(images.shape[2:])) != self.size:
            shrinks = any(old > new for old, new in zip(sides, self.size, strict=True))
            views = interpolate(views, self.size, mode="bicubic", antialias=shrinks)
        pooled, thread = {}, get_ident()

        def keep(name: str, _: Any, __: Any, output: Any) -> None:
            # Other threads may be running the same network.
            if get_ident() == thread:
                tensors = (leaf for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor))
                parts = (part for tensor in tensors for part in self._pool(tensor))
                pooled[name] = [part.reshape(-1, n_passes * part.shape[1]) for part in parts]

        with ExitStack() as hooks:
            for name in self.layers:
                layer = self.network.get_submodule(name)
                hooks.callback(layer.register_forward_hook(partial(keep, name)).remove)
            keep("", None, None, self.network(views))
        return pooled

    def _pool(self, output: torch.Tensor) -> list[torch.Tensor]:
        """The mean and the standard deviation over the positions of a map, or over the tokens."""
        if output.ndim == 3:
            output = output[:, getattr(self.network, "num_prefix_tokens", 0) :].mT
        elif output.ndim == 4 and self._has_channels_last(*output.shape[1:]):
            output = output.movedim(3, 1)
        values = output.to(self.mixing.dtype).reshape(*output.shape[:2], -1)
        means, count = values.mean(dim=2), values.shape[2]
        if count == 1:
            return [means]
        return [
            means,
            torch.linalg.vector_norm(values - means[..., None], dim=2) / math.sqrt(count),
        ]

    def _has_channels_last(self, first: int, middle: int, last: int) -> bool:
        """As timm says, or as the maps of square images show."""
        if getattr(self.network, "output_fmt", None) == "NHWC":
            return True
        return self.size[0] == self.size[1] and first == middle != last


class PretrainedNetwork(torch.nn.Module):
    """A fitted `PretrainedFeatures`, from raw samples to standardised features."""

    mean: torch.Tensor
    scale: torch.Tensor

    def __init__(self, features: Any, depths: Depths) -> None:
        super().__init__()
        self.reader, self.depths = ImageReader(features, scale=True), depths
        self.register_buffer("mean", own_tensor(features.mean_))
        self.register_buffer("scale", own_tensor(features.scale_))

    def forward(self, samples: torch.Tensor) -> torch.Tensor:
        return self.of_images(self.reader(samples))

    def of_images(self, images: torch.Tensor) -> torch.Tensor:
        parts = [part for layer in self.depths(images).values() for part in layer]
        return (torch.cat(parts, dim=1) - self.mean) / self.scale
