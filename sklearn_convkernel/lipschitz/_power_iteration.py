"""Following the norm of a layer while it trains, by power iteration from pass to pass."""

import numpy as np
import torch
from torch import nn

from ..operators import Convolution, Geometry

# Training raises the singular values that the estimate does not see. A little of a fixed random
# vector keeps every direction alive, and momentum makes a new top grow several times faster.
_NOISE = 0.03
_MOMENTUM = 0.2


class PowerIteration(nn.Module):
    """`vectors` holds the present unit vector and, on its scale, the one before it."""

    vectors: torch.Tensor
    noise: torch.Tensor

    def __init__(self, filter_: torch.Tensor, geometry: Geometry) -> None:
        super().__init__()
        # Where no two outputs share a pixel, the norm is that of the reshaped weight.
        self.is_matrix = geometry.groups == 1 and all(
            not axis.reads_padding and (axis.extent <= axis.stride or axis.outputs == 1)
            for axis in geometry.axes
        )
        self.convolution = Convolution(geometry, geometry.groups)
        image_shape = filter_.shape[1] * geometry.groups, *self.convolution.sides
        shape = (filter_[0].numel(),) if self.is_matrix else image_shape
        # Its own generator leaves torch's alone, and gives all processes of a job the same start.
        noise = np.random.default_rng(0).standard_normal((1, *shape))
        start = torch.from_numpy(noise / np.linalg.norm(noise)).to(filter_.dtype)
        self.register_buffer("noise", start.to(filter_.device), persistent=False)
        self.register_buffer("vectors", torch.cat([self.noise, torch.zeros_like(self.noise)]))

    def forward(self, filter_: torch.Tensor, n_steps: int) -> torch.Tensor:
        """An estimate of the norm from below, which gradients flow through."""
        for _ in range(n_steps - 1):
            self._step(filter_.detach(), advance=True)
        return self._step(filter_, advance=n_steps > 0)

    def _step(self, filter_: torch.Tensor, advance: bool) -> torch.Tensor:
        vector, previous = self.vectors.to(filter_.dtype, copy=True).split(1)
        weight = filter_.flatten(1) if self.is_matrix else filter_
        with torch.no_grad():
            left = _unit(vector @ weight.T if self.is_matrix else self.convolution(weight, vector))
        back = left @ weight if self.is_matrix else self.convolution.transposed(weight, left)
        if advance:
            following = _unit(back.detach()) - _MOMENTUM * previous + _NOISE * self.noise
            self.vectors.copy_(_unit(torch.cat([following, vector]), following))
        return torch.linalg.vector_norm(back)


def _unit(tensor: torch.Tensor, measured: torch.Tensor | None = None) -> torch.Tensor:
    length = torch.linalg.vector_norm(tensor if measured is None else measured)
    return tensor / torch.where(length > 0, length, 1)
