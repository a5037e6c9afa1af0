"""Kernel matrices that are read a tile at a time: stored, from a function, or named."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

from .._runtime.device import Values, float_dtype, to_tensor
from .._runtime.memory import TILE_VALUES, band_values, own_free_bytes, spans
from .._runtime.products import (
    Block,
    add_inner_products,
    add_lower_gram,
    finite,
    mirror_lower,
    squared_lengths,
)
from .._runtime.progress import Verbose, progress
from ._feature_matrix import FeatureMatrix, float64_bands

_TILE_SIDE = math.isqrt(TILE_VALUES)
# A strip of the kernel between new samples and all the training samples.
_STRIP_VALUES, _FEWEST_ROWS = 2**27, 256
# The error that an entry of a user's kernel may carry, as a share of the largest entry.
_ENTRY_TOLERANCE = 5e-5


class Kernel(Protocol):
    """K[i, j] between some samples i and the training samples j."""

    @property
    def tile_shape(self) -> tuple[int, int]: ...

    def tile(self, rows: np.ndarray, columns: slice) -> torch.Tensor: ...

    def gram(self, rows: np.ndarray) -> torch.Tensor:
        """K[rows, rows], where the samples i are the training samples."""


@dataclass(frozen=True)
class StoredKernel:
    matrix: Values
    device: torch.device

    @property
    def tile_shape(self) -> tuple[int, int]:
        return band_values(self.device) // self.matrix.shape[1], self.matrix.shape[1]

    def tile(self, rows: np.ndarray, columns: slice) -> torch.Tensor:
        return self._on_device(self.matrix[rows, columns])

    def gram(self, rows: np.ndarray) -> torch.Tensor:
        return self._on_device(self.matrix[rows[:, None], rows])

    def _on_device(self, values: Values) -> torch.Tensor:
        if isinstance(values, torch.Tensor):
            return values
        return to_tensor(values, self.device, float_dtype(values))


@dataclass(frozen=True)
class FunctionKernel:
    function: Callable[[np.ndarray, np.ndarray], np.ndarray]
    samples: np.ndarray
    training_samples: np.ndarray
    device: torch.device
    tile_shape: tuple[int, int] = (_TILE_SIDE, _TILE_SIDE)

    def tile(self, rows: np.ndarray, columns: slice) -> torch.Tensor:
        return self._call(self.samples[rows], self.training_samples[columns])

    def gram(self, rows: np.ndarray) -> torch.Tensor:
        samples = self.samples[rows]
        return self._call(samples, samples)

    def _call(self, left: np.ndarray, right: np.ndarray) -> torch.Tensor:
        values = self.function(left, right)
        return to_tensor(values, self.device, float_dtype(values))


@dataclass(frozen=True)
class NamedKernel:
    """A named kernel is a function of sums over the features, which are added block by block."""

    name: str
    features: FeatureMatrix
    training_features: FeatureMatrix
    gamma: float = 1.0
    degree: int = 1
    coef0: float = 0.0

    @property
    def tile_shape(self) -> tuple[int, int]:
        """Every tile computes again the features that are not kept, so those get few tiles."""
        if self.training_features.is_computed:
            side = max(_TILE_SIDE, math.isqrt(own_free_bytes(self.features.device) // 64))
            return side, side
        if self.features.is_computed:
            n_training = len(self.training_features)
            return min(_TILE_SIDE, max(_FEWEST_ROWS, _STRIP_VALUES // n_training)), n_training
        return _TILE_SIDE, _TILE_SIDE

    def tile(self, rows: np.ndarray, columns: slice) -> torch.Tensor:
        training, zeros = self.training_features, self.features.zeros
        sums = zeros(len(rows), columns.stop - columns.start)
        row_squares, column_squares = zeros(sums.shape[0]), zeros(sums.shape[1])
        rights = training.signed_blocks(columns)
        for span, left in self.features.signed_blocks(rows):
            right = training.read(columns, span) if training.kept else next(rights)[1]
            self._add(sums, left, right, sign := 1 if span else -1)
            if self.name == "rbf":
                row_squares += sign * squared_lengths(left)
                column_squares += sign * squared_lengths(right)
        return self._finish(sums, row_squares, column_squares)

    def gram(self, rows: np.ndarray) -> torch.Tensor:
        sums = self.features.zeros(len(rows), len(rows))
        for block, sign in self._blocks(rows):
            if self.name == "laplacian":
                _add_l1_distances(sums, block, block)
            else:
                add_lower_gram(sums, block, sign)
        mirror_lower(sums)
        squares = sums.diagonal().clone()
        return self._finish(sums, squares, squares)

    def lower_strips(self, bands: Sequence[slice]) -> list[torch.Tensor]:
        """K[band, : band.stop] for each of the bands of rows that make up the training samples."""
        strips = [(band, self.features.zeros(band.stop - band.start, band.stop)) for band in bands]
        for block, sign in self._blocks(np.arange(len(self.features))):
            for band, sums in strips:
                self._add(sums, block[band], block[: band.stop], sign)
        squares = torch.cat([sums.diagonal(band.start) for band, sums in strips])
        return [self._finish(sums, squares[band], squares[: band.stop]) for band, sums in strips]

    def _add(self, sums: torch.Tensor, left: Block, right: Block, sign: int) -> None:
        if self.name == "laplacian":
            return _add_l1_distances(sums, left, right)
        return add_inner_products(sums, left, right, sign)

    def _blocks(self, rows: np.ndarray) -> Iterator[tuple[Block, int]]:
        # Features that are being computed show their own progress.
        is_whole = len(rows) == len(self.features)
        verbose = is_whole and not self.features.is_computed and self.features.verbose
        with progress(None, "Gram matrix", verbose, self.features.n_columns) as bar:
            for columns, block in self.features.signed_blocks(rows):
                yield block, 1 if columns else -1
                bar.update(block.shape[1] if columns else 0)

    def _finish(
        self, sums: torch.Tensor, row_squares: torch.Tensor, column_squares: torch.Tensor
    ) -> torch.Tensor:
        settings = self.name, self.gamma, self.degree, self.coef0
        return finite(kernel_from_sums(sums, row_squares, column_squares, *settings))


def kernel_from_sums(
    sums: torch.Tensor,
    row_squares: torch.Tensor,
    column_squares: torch.Tensor,
    name: str,
    gamma: float,
    degree: int,
    coef0: float,
) -> torch.Tensor:
    """Turn inner products, or for "laplacian" L1 distances, into kernel values, in place."""
    if name == "rbf":
        sums.mul_(-2).add_(row_squares[:, None]).add_(column_squares).clamp_(min=0)
    if name in ("rbf", "laplacian"):
        return sums.mul_(-gamma).exp_()
    return sums.mul_(gamma).add_(coef0).pow_(degree) if name == "poly" else sums


def scale_gamma(name: str, features: FeatureMatrix) -> float:
    """The gamma at which a kernel does not depend on the scale of the features."""
    variance = 0.0 if name == "linear" else features.variance()
    spread = math.sqrt(max(variance, 0)) if name == "laplacian" else variance
    return 1 / (features.n_columns * spread) if spread > 0 else 1.0


def multiply(
    kernel: Kernel, rows: np.ndarray, alpha: torch.Tensor, verbose: Verbose = False
) -> torch.Tensor:
    """K[rows, :] @ alpha, in float64."""
    tile_rows, tile_columns = kernel.tile_shape
    product = alpha.new_zeros(len(rows), alpha.shape[1])
    for part in progress(spans(len(rows), tile_rows), "Kernel values", verbose):
        for columns in spans(len(alpha), tile_columns):
            for band, values in float64_bands(kernel.tile(rows[part], columns)):
                product[part][band].addmm_(values, alpha[columns])
    return product


def check_gram(gram: torch.Tensor) -> None:
    """Refuse a matrix that is not symmetric and positive semidefinite, up to rounding."""
    tolerance = _ENTRY_TOLERANCE * float(gram.abs().max())
    if float((gram - gram.T).abs_().max()) > 2 * tolerance:
        raise ValueError(
            "The kernel matrix of the training samples is not symmetric. Its rows and columns must "
            "be the same samples in the same order."
        )
    shifted = gram.to(torch.float64, copy=True)
    shifted.diagonal().add_(2 * math.sqrt(len(gram)) * tolerance)
    if tolerance and torch.linalg.cholesky_ex(shifted).info:
        raise ValueError(
            "The kernel is indefinite: its matrix has a negative eigenvalue, along which the flow "
            "diverges. Use a positive semidefinite kernel (similarities, not distances)."
        )


def _add_l1_distances(sums: torch.Tensor, left: Block, right: Block) -> None:
    for band in spans(len(left), TILE_VALUES // len(right)):
        sums[band] += torch.cdist(left[band].to(sums.dtype), right.to(sums.dtype), p=1)
