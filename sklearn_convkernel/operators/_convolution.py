"""Products with a geometry's convolution and with its transpose, on batches of images."""

import torch
from torch.nn import functional

from ._geometry import Geometry


class Convolution:
    """Works the geometry out once, so that torch.compile meets no NumPy in its methods."""

    def __init__(self, geometry: Geometry, groups: int) -> None:
        axes = geometry.axes
        self.groups = groups
        self.sides = [axis.inputs for axis in axes]
        self.strides = [axis.stride for axis in axes]
        self.dilations = [axis.dilation for axis in axes]
        # torch's own padding is free, but has only zeros, and the same on both sides.
        is_plain = [a.mode == "zeros" and a.before == a.after for a in axes]
        self.zeros = [a.before if plain else 0 for a, plain in zip(axes, is_plain, strict=True)]
        self.unread = [
            a.before + a.inputs + a.after - a.span if plain else 0
            for a, plain in zip(axes, is_plain, strict=True)
        ]
        # For the other axes, the pixel at each padded place. One past the last pixel is a zero.
        self.sources = {
            dim: torch.from_numpy(axis.padded_sources() % (axis.inputs + 1))
            for dim, axis in enumerate(axes)
            if not is_plain[dim]
        }

    def __call__(self, weight: torch.Tensor, images: torch.Tensor) -> torch.Tensor:
        for dim, sources in self.sources.items():
            one_zero = [0, 0] * (len(self.sides) - dim - 1) + [0, 1]
            images = functional.pad(images, one_zero).index_select(
                dim + 2, sources.to(images.device)
            )
        return self._convolve(weight, images, transposed=False)

    def transposed(self, weight: torch.Tensor, outputs: torch.Tensor) -> torch.Tensor:
        images = self._convolve(weight, outputs, transposed=True)
        for dim, sources in self.sources.items():
            shape = [*images.shape[: dim + 2], self.sides[dim] + 1, *images.shape[dim + 3 :]]
            images = images.new_zeros(shape).index_add(dim + 2, sources.to(images.device), images)
            images = images.narrow(dim + 2, 0, self.sides[dim])
        return images

    def _convolve(
        self, weight: torch.Tensor, images: torch.Tensor, transposed: bool
    ) -> torch.Tensor:
        extra = self.unread if transposed else [0] * len(self.sides)
        return torch.convolution(
            images,
            weight,
            None,
            self.strides,
            self.zeros,
            self.dilations,
            transposed,
            extra,
            self.groups,
        )
