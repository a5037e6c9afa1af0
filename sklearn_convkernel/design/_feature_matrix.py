"""A matrix of features that is read in blocks of columns, and need not exist as a whole."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self, cast

import numpy as np
import torch

from .._runtime.device import Values, empty, float_dtype, needs_float64, to_tensor, torch_dtype
from .._runtime.lazy import Samples, rows_per_part
from .._runtime.memory import HOST, band_values, require_memory, spans
from .._runtime.products import Block, Int8Block
from .._runtime.progress import Verbose, progress
from .._sklearn.inputs import from_containers
from ._plan import MOST_FLOAT64_COLUMNS
from ._sources import Source

Rows = np.ndarray | slice

_COLUMNS_PER_BLOCK = 2048
# Each pass over a set of rows has its own start-up cost, such as redrawing the weights.
_ROWS_PER_PASS = 8192
_PROBE_ROWS = 16
_FLOAT64 = np.dtype(np.float64)


@dataclass(frozen=True)
class KeptFeatures:
    """Blocks side by side. In int8, `norms` has each block's, by its first and last column."""

    values: Values
    norms: dict[tuple[int, int], torch.Tensor] = field(default_factory=dict)

    def columns(self) -> list[slice]:
        even = spans(self.values.shape[1], _COLUMNS_PER_BLOCK)
        return [slice(*ends) for ends in self.norms] or even

    def write(self, rows: slice, columns: slice, block: Block) -> None:
        values = torch.as_tensor(self.values)
        if isinstance(block, Int8Block):
            ends = columns.start, columns.stop
            self.norms.setdefault(ends, empty((len(values), 2), HOST, np.float32))
            self.norms[ends][rows], block = block.norms.to(HOST), block.levels
        values[rows, columns] = block.to(values.device)

    def read(self, rows: Rows, columns: slice, device: torch.device) -> Block:
        values = torch.as_tensor(self.values[rows, columns]).to(device)
        if not self.norms:
            return values
        return Int8Block(values, self.norms[columns.start, columns.stop][rows].to(device))


@dataclass(frozen=True)
class FeatureMatrix:
    """The features of `samples`, less `origin`, on `device`: in `dtype`, or rounded to int8.

    Without a `source`, the flattened samples are the features. `own_dtype` is the source's.
    `on_read` is shown the rows, columns and values of each block. With `joins`, the source's blocks
    are read as one.
    """

    samples: Any
    source: Source | None
    n_columns: int
    device: torch.device
    verbose: Verbose
    origin: np.ndarray | None = None
    own_dtype: np.dtype = _FLOAT64
    dtype: np.dtype = _FLOAT64
    int8: bool = False
    kept: KeptFeatures | None = None
    on_read: Callable[[Rows, slice, Block], None] | None = None
    joins: bool = False

    @classmethod
    def for_training(
        cls,
        samples: Samples,
        source: Source | None,
        centre: bool,
        device: torch.device,
        verbose: Verbose,
    ) -> Self:
        """Learn the features' number and dtype, and a point near their mean, from a few rows.

        Features that are nearly equal in all rows would lose their differences in float32 sums.
        Any origin near their mean prevents that. `centre` says that the model allows one.
        """
        probe = samples[:: max(1, len(samples) // _PROBE_ROWS)][:_PROBE_ROWS]
        blocks = source.blocks(probe, HOST) if source else [np.reshape(probe, (len(probe), -1))]
        arrays = map(from_containers, blocks)
        mean = np.hstack([at.mean(axis=0, dtype=float).astype(float_dtype(at)) for at in arrays])
        dtype = mean.dtype if centre and len(mean) > MOST_FLOAT64_COLUMNS else _FLOAT64
        origin = mean if centre else None
        return cls(samples, source, len(mean), device, verbose, origin, mean.dtype, dtype)

    @property
    def is_computed(self) -> bool:
        """Whether each read runs the source."""
        return self.source is not None and self.kept is None

    @property
    def itemsize(self) -> int:
        return 1 if self.int8 else self.dtype.itemsize

    def __len__(self) -> int:
        return len(self.samples)

    def of(self, samples: Any) -> Self:
        """The same features of other samples."""
        return replace(self, samples=samples, kept=None, on_read=None)

    def zeros(self, *shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=torch_dtype(self.dtype), device=self.device)

    def blocks(self, rows: Rows) -> Iterator[tuple[slice, Block]]:
        """The given rows, block by block. A block may share the user's memory."""
        if isinstance(rows, np.ndarray) and (np.diff(rows) == 1).all():
            rows = slice(rows[0], rows[-1] + 1)  # a view, where indexing would copy
        for columns, block in self._blocks(rows):
            if self.on_read:
                self.on_read(rows, columns, block)
            yield columns, block

    def passes(self, rows: np.ndarray) -> Iterator[tuple[slice, slice, Block]]:
        step = _ROWS_PER_PASS
        if self.is_computed:
            # One part of the samples is read and prepared once for all the blocks of a pass.
            step = min(step, rows_per_part(self.samples))
        parts = spans(len(rows), step)
        for part in progress(parts, "All samples", self.verbose) if parts[1:] else parts:
            for columns, block in self.blocks(rows[part]):
                yield part, columns, block

    def signed_blocks(self, rows: Rows) -> Iterator[tuple[slice | None, Block]]:
        """The blocks of a kernel. One whose columns are None is a penalty, and is subtracted."""
        return self.blocks(rows)

    def read(self, rows: Rows, columns: Any) -> Block:
        """Any one block of kept features."""
        return cast(KeptFeatures, self.kept).read(rows, columns, self.device)

    def penalised(self, coefficients: torch.Tensor) -> torch.Tensor:
        """Turn features.T @ alpha, in place, into the coefficients under any penalty."""
        return coefficients

    def dense(self, rows: np.ndarray) -> torch.Tensor:
        blocks = [block.to(torch.float64) for _, block in self.blocks(rows)]
        return torch.cat(blocks, dim=1) if blocks[1:] else blocks[0]

    def keep(self, where: torch.device) -> Self:
        """The same matrix, computed once and held on `where`."""
        values = empty((len(self), self.n_columns), where, np.int8 if self.int8 else self.dtype)
        # NumPy gathers rows faster than torch.
        kept = KeptFeatures(values.numpy() if where == HOST else values)
        for rows, columns, block in self.passes(np.arange(len(self))):
            kept.write(rows, columns, block)
        return replace(self, kept=kept)

    def multiply(self, rows: np.ndarray, coefficients: torch.Tensor) -> torch.Tensor:
        """features[rows] @ coefficients, in float64."""
        product = self.zeros(len(rows), coefficients.shape[1]).double()
        for part, columns, block in self.passes(rows):
            factor = coefficients[columns].to(self.device, torch.float64)
            for band, values in float64_bands(block):
                product[part][band].addmm_(values, factor)
        return product

    def multiply_transposed(
        self, rows: np.ndarray, alpha: torch.Tensor, out: torch.Tensor
    ) -> torch.Tensor:
        """Add features[rows].T @ alpha, computed in float64, to `out` on any device."""
        for part, columns, block in self.passes(rows):
            # In this orientation the product takes a third of the time.
            product = alpha.new_zeros(alpha.shape[1], block.shape[1])
            for band, values in float64_bands(block):
                product.addmm_(alpha[part][band].T, values)
            out[columns] += product.T.to(out.device)
        return out

    def primal(self, alphas: np.ndarray) -> np.ndarray:
        """features.T @ alphas, from (rows, rounds, outputs) to (features, rounds, outputs)."""
        n_rows, n_rounds, n_outputs = alphas.shape
        dtype = _FLOAT64 if needs_float64(alphas) else self.own_dtype
        require_memory(
            self.n_columns * n_rounds * n_outputs * dtype.itemsize,
            HOST,
            f"{n_rounds:,} rounds of {self.n_columns:,} x {n_outputs:,} coefficients",
            "Use fewer features or rounds, or solver='dual' without staged_predict.",
        )
        coefficients = np.zeros((self.n_columns, n_rounds * n_outputs), dtype)
        alpha = to_tensor(alphas.reshape(n_rows, -1), self.device, np.float64)
        out = torch.from_numpy(coefficients)
        self.penalised(self.multiply_transposed(np.arange(n_rows), alpha, out))
        return coefficients.reshape(-1, n_rounds, n_outputs)

    def at_origin(self, path: np.ndarray, is_primal: bool) -> np.ndarray | float:
        """What the shift of the features took off the outputs of each round of a linear model."""
        if (factor := self.origin) is None:
            return 0.0
        if not is_primal:
            origin = self.penalised(to_tensor(factor[:, None], self.device, np.float64).clone())
            factor = from_containers(self.multiply(np.arange(len(self)), origin))[:, 0]
        return np.einsum("f,fro->ro", factor, path, dtype=np.float64)

    def variance(self) -> float:
        """The variance of all the entries, as they are before `origin` is taken off."""
        count = len(self) * self.n_columns
        origin = np.zeros(self.n_columns) if self.origin is None else self.origin
        reference, total, squares = None, 0.0, 0.0
        for _, columns, block in self.passes(np.arange(len(self))):
            shift = to_tensor(origin[columns], self.device, np.float64)
            for _, values in float64_bands(block):
                reference = float(values[0, 0] + shift[0]) if reference is None else reference
                deviations = values + (shift - reference)
                total += float(deviations.sum())
                squares += float(deviations.square_().sum())
        return squares / count - (total / count) ** 2

    def _blocks(self, rows: Rows) -> Iterator[tuple[slice, Block]]:
        if self.kept is not None:
            for columns in self.kept.columns():
                yield columns, self.kept.read(rows, columns, self.device)
        elif self.source is None:
            flat = self.samples.reshape(len(self), -1)
            for columns in spans(self.n_columns, _COLUMNS_PER_BLOCK):
                yield columns, self._centred(flat[rows, columns], columns)
        else:
            columns, blocks = slice(0, 0), self.source.blocks(self.samples[rows], self.device)
            for values in [self._joined(blocks)] if self.joins else blocks:
                columns = slice(columns.stop, columns.stop + values.shape[1])
                yield columns, self._centred(values, columns)

    def _joined(self, blocks: Iterator[Values]) -> Values:
        return torch.cat([to_tensor(at, self.device, self.dtype) for at in blocks], dim=1)

    def _centred(self, values: Values, columns: slice) -> Block:
        block = to_tensor(values, self.device, self.dtype)
        if self.origin is None:
            return block
        origin = to_tensor(self.origin[columns], self.device, self.dtype)
        return Int8Block.of(block, origin) if self.int8 else block - origin


def float64_bands(block: Block) -> Iterator[tuple[slice, torch.Tensor]]:
    for band in spans(len(block), band_values(block.device) // block.shape[1]):
        yield band, block[band].to(torch.float64)
