"""Features under a penalty |Dw|^2 / ridge on the response to some differences D of features.

That is the kernel K - Z Z^T, with Z = features @ D^T @ W and W W^T = (D D^T + ridge)^-1. The
features themselves stay as they are, so Z is one more block of columns, which counts negatively.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch

from .._runtime.device import to_numpy, to_tensor, torch_dtype
from .._runtime.memory import HOST, require_memory
from .._runtime.products import Block, Int8Block, add_inner_products
from ..design._feature_matrix import FeatureMatrix, KeptFeatures, Rows
from ..design._kernels import NamedKernel


@dataclass(frozen=True, kw_only=True)
class PenalisedFeatures(FeatureMatrix):
    """`differences` are D, on the host. `projections` are Z, unless each read is to compute it.

    In a fit, `sources` are the training rows that D's rows are changes of.
    """

    differences: KeptFeatures
    whitener: np.ndarray
    projections: np.ndarray | None = None
    sources: np.ndarray | None = None

    @classmethod
    def under(
        cls,
        features: FeatureMatrix,
        differences: KeptFeatures,
        whitener: np.ndarray,
        cross: Any = None,
    ) -> Self:
        """`cross` is features @ D^T, if that is known."""
        penalised = cls(**vars(features), differences=differences, whitener=whitener)
        if features.is_computed:
            return penalised
        cross = (
            inner_products(features, np.arange(len(features)), differences)
            if cross is None
            else cross
        )
        return replace(penalised, projections=to_numpy(penalised.whitened(cross)))

    def of(self, samples: Any) -> Self:
        return replace(super().of(samples), projections=None, sources=None)

    def signed_blocks(self, rows: Rows) -> Iterator[tuple[slice | None, Block]]:
        cross = None
        for columns, block in self.blocks(rows):
            yield columns, block
            if self.projections is None:
                cross = self.zeros(len(block), len(self.whitener)) if cross is None else cross
                add_inner_products(
                    cross, block, self.differences.read(slice(None), columns, self.device)
                )
        yield None, self.read(rows, None) if cross is None else self.whitened(cross)

    def read(self, rows: Rows, columns: slice | None) -> Block:
        if columns is None and self.projections is not None:
            return to_tensor(self.projections[rows], self.device, self.dtype)
        return super().read(rows, columns)

    def penalised(self, coefficients: torch.Tensor) -> torch.Tensor:
        matrix, pairs = as_matrix(self, self.differences), np.arange(len(self.whitener))
        whitener = to_tensor(self.whitener, self.device, np.float64)
        responses = whitener.T @ matrix.multiply(pairs, coefficients)
        return matrix.multiply_transposed(pairs, -whitener @ responses, out=coefficients)

    def whitened(self, cross: torch.Tensor) -> torch.Tensor:
        return (cross.double() @ to_tensor(self.whitener, self.device, np.float64)).to(cross.dtype)


def differences_of(
    features: FeatureMatrix,
    n_pairs: int,
    parts: Iterable[tuple[np.ndarray, FeatureMatrix, np.ndarray]],
) -> KeptFeatures:
    """Each part is some changed samples, and a matrix with the rows of it that they come from."""
    what = f"The {features.n_columns:,} features of {n_pairs:,} changed images"
    n_bytes = n_pairs * features.n_columns * features.itemsize
    require_memory(n_bytes, HOST, what, "Use fewer features, or fewer nuisances.")
    dtype, exact = np.int8 if features.int8 else features.dtype, torch_dtype(features.dtype)
    kept, span = KeptFeatures(np.empty((n_pairs, features.n_columns), dtype)), slice(0, 0)
    for changed, before, rows in parts:
        span, olds = slice(span.stop, span.stop + len(rows)), before.blocks(rows)
        for columns, new in replace(features.of(changed), int8=False).blocks(slice(None)):
            old = before.read(rows, columns) if before.kept else next(olds)[1]
            delta = new.to(exact) - old.to(exact)
            kept.write(span, columns, Int8Block.of(delta, 0 * delta[0]) if features.int8 else delta)
    return kept


def as_matrix(like: FeatureMatrix, kept: KeptFeatures) -> FeatureMatrix:
    rows = range(len(kept.values))
    return FeatureMatrix(
        rows, None, like.n_columns, like.device, False, dtype=like.dtype, kept=kept
    )


def inner_products(features: FeatureMatrix, rows: np.ndarray, kept: KeptFeatures) -> torch.Tensor:
    return NamedKernel("linear", features, as_matrix(features, kept)).tile(
        rows, slice(0, len(kept.values))
    )


def own_products(features: FeatureMatrix, kept: KeptFeatures) -> torch.Tensor:
    matrix = as_matrix(features, kept)
    return NamedKernel("linear", matrix, matrix).gram(np.arange(len(matrix))).double()


def whitener_of(products: torch.Tensor, ridge: float, is_used: np.ndarray) -> torch.Tensor:
    """W for the pairs that are used, from D D^T. The other pairs' rows are zero."""
    used = np.flatnonzero(is_used)
    identity = torch.eye(len(used), dtype=products.dtype, device=products.device)
    factor = torch.linalg.cholesky(products[used[:, None], used] + ridge * identity)
    whitener = products.new_zeros(len(products), len(used))
    whitener[used] = torch.linalg.solve_triangular(factor, identity, upper=False).T
    return whitener


def from_pairs(features: FeatureMatrix, pairs: dict[str, Any] | None) -> FeatureMatrix:
    """Under the penalty of a dual model's stored samples "before" and "after" their change."""
    if pairs is None:
        return features
    rows = np.arange(len(pairs["after"]))
    kept = differences_of(
        features, len(rows), [(pairs["after"], features.of(pairs["before"]), rows)]
    )
    whitener = whitener_of(own_products(features, kept), pairs["ridge"], rows >= 0)
    return PenalisedFeatures.under(features, kept, to_numpy(whitener))
