"""A convolution as it really runs, written out as a matrix."""

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch
from scipy import sparse

from ._geometry import Axis, Geometry, flat_indices
from ._tensors import Piece, eigvalsh, excess_projectors, gain_at_top, index


class Dense:
    """The same interface as a `Circulant`, for a single matrix that is the true operator."""

    def __init__(self, geometry: Geometry) -> None:
        self.geometry = geometry
        axes = geometry.axes
        self.n_outputs = math.prod(axis.outputs for axis in axes)
        self.n_inputs = math.prod(axis.inputs for axis in axes)
        taps, outputs, inputs = zip(*map(entries, axes), strict=True)
        self.taps = flat_indices(taps, (axis.taps for axis in axes))
        rows = flat_indices(outputs, (axis.outputs for axis in axes))
        self.blocks = rows * self.n_inputs + flat_indices(inputs, (axis.inputs for axis in axes))

    @cached_property
    def squared_gain(self) -> float:
        """The largest factor by which the map from taps to this operator grows a squared norm."""
        return math.prod(np.linalg.eigvalsh(tap_overlaps(axis))[-1] for axis in self.geometry.axes)

    def values_per_bank(self, banks: torch.Tensor) -> int:
        return self.n_matrix_values(banks) + len(self.taps) * banks.shape[1] * banks.shape[2]

    def n_matrix_values(self, banks: torch.Tensor) -> int:
        return math.prod(self.geometry.matrix_shape(banks))

    def singular_values(self, banks: torch.Tensor) -> torch.Tensor:
        return torch.linalg.svdvals(self._tall_matrices(banks))

    def norm(self, banks: torch.Tensor) -> torch.Tensor:
        """The largest singular value of each bank. Differentiable."""
        matrices = self._tall_matrices(banks)
        if matrices.requires_grad:
            return gain_at_top(matrices)
        return eigvalsh(matrices.mT @ matrices)[:, -1].clamp(min=0).sqrt()

    def excess(
        self, banks: torch.Tensor, limits: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The squared distance of the operator from its clipped self, and half its gradient."""
        matrices = self._tall_matrices(banks)
        projectors, excess = excess_projectors(matrices.mT @ matrices, limits)
        return excess.square().sum(dim=1), self._adjoint(matrices @ projectors, banks)

    def matrices(self, banks: torch.Tensor) -> Iterator[Piece]:
        yield Piece(
            self._tall_matrices(banks)[:, None],
            banks.new_ones(1),
            lambda matrices: self._adjoint(matrices[:, 0], banks),
        )

    def _adjoint(self, matrices: torch.Tensor, banks: torch.Tensor) -> torch.Tensor:
        matrices = matrices.mT if self._is_wide(banks) else matrices
        blocks = matrices.reshape(len(banks), -1, self.n_outputs, banks.shape[2], self.n_inputs)
        blocks = blocks.transpose(2, 3).flatten(3)[..., index(self.blocks, banks)]
        return torch.zeros_like(banks).index_add_(3, index(self.taps, banks), blocks)

    def _is_wide(self, banks: torch.Tensor) -> bool:
        rows, columns = self.geometry.matrix_shape(banks)
        return rows < columns

    def _tall_matrices(self, banks: torch.Tensor) -> torch.Tensor:
        matrices = self.written_out(banks)
        return matrices.mT if self._is_wide(banks) else matrices

    def written_out(self, banks: torch.Tensor) -> torch.Tensor:
        blocks = banks.new_zeros(*banks.shape[:3], self.n_outputs * self.n_inputs)
        blocks.index_add_(3, index(self.blocks, banks), banks[..., index(self.taps, banks)])
        blocks = blocks.unflatten(3, (self.n_outputs, self.n_inputs)).transpose(2, 3)
        return blocks.reshape(len(banks), *self.geometry.matrix_shape(banks))


def entries(axis: Axis) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The tap, the row and the column of every entry of an axis's matrix."""
    sources = axis.sources()
    taps, outputs = np.nonzero(sources >= 0)
    return taps, outputs, sources[taps, outputs]


def tap_overlaps(axis: Axis) -> np.ndarray:
    """For each pair of taps, the number of outputs for which they read the same pixel."""
    taps, outputs, inputs = entries(axis)
    places = np.unique(outputs * axis.inputs + inputs, return_inverse=True)[1]
    reads = sparse.csr_array((np.ones(len(taps)), (taps, places)), (axis.taps, len(taps) + 1))
    return (reads @ reads.T).toarray()
