"""Gradient flow on one batch of rows: alpha = phi(K) Y, with phi(K) = K^-1 (I - exp(-t K))."""

import math
from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

# With s = 1 / (1 + _SHIFT * t * lambda), phi(lambda) / (t s) is a smooth function of s on [0, 1],
# whatever the spectrum. A Chebyshev series of 28 terms gives it to a relative 1e-11, and one of
# 14 terms to 1e-5.
_SHIFT = 0.04
_N_TERMS = {torch.float64: 28, torch.float32: 14}
# A series whose terms have grown this much has met eigenvalues that rounding made negative.
_MOST_GROWTH = 1e3
# An eigendecomposition serves any number of times, at the cost of about this many series.
_MOST_SERIES = 5
_MOST_FLOAT32_CONDITION = 1e5

# One time for all the outputs, or one for each.
FlowTime = float | tuple[float, ...]


def as_flow_time(times: Any) -> FlowTime:
    each = tuple(map(float, np.ravel(times)))
    return each if len(set(each)) > 1 else each[0]


class Path(NamedTuple):
    """Predictions for some rows as a function of the flow time, in the eigenvectors' basis."""

    values: torch.Tensor
    coordinates: torch.Tensor
    basis: torch.Tensor
    intercept: torch.Tensor

    def at(self, times: torch.Tensor) -> torch.Tensor:
        """From times (..., 1 or outputs) to predictions (..., rows, outputs)."""
        flowed = gains(self.values, times[..., None]) * self.coordinates
        return (flowed @ self.basis.T).mT + self.intercept


class BatchFlow:
    """The flow of the weighted squared loss on a batch, with an intercept that is not penalised.

    `gram` may be singular. Its dtype says how much rounding noise it carries. The flow is computed
    in float64, or its series in float32 if it `is_coarse`, as with int8 features.
    """

    def __init__(
        self,
        gram: torch.Tensor,
        weights: torch.Tensor,
        fit_intercept: bool,
        is_coarse: bool = False,
    ) -> None:
        self.series_dtype = torch.float32 if is_coarse else torch.float64
        self.roots = weights.sqrt()[:, None]
        total = float(weights.sum())
        self.shares = weights / total if fit_intercept and total else torch.zeros_like(weights)
        self.precision = torch.finfo(gram.dtype).eps
        # A bound on the eigenvalues that rounding alone gives: of the entries, and of `eigh`.
        of_entries = 2 * math.sqrt(len(gram)) * self.precision
        of_eigh = 4 * len(gram) * torch.finfo(torch.float64).eps
        self.noise = float(gram.diagonal().max()) * float(weights.max()) * (of_entries + of_eigh)

        self.matrix = gram.to(torch.float64, copy=True)
        self.column_means = self.shares @ self.matrix
        half_centre = self.column_means - self.column_means @ self.shares / 2
        self.matrix.sub_(half_centre).sub_(half_centre[:, None]).mul_(self.roots).mul_(self.roots.T)

    @property
    def trace(self) -> torch.Tensor:
        return self.matrix.trace()

    def solve(self, targets: torch.Tensor, time: FlowTime) -> tuple[torch.Tensor, torch.Tensor]:
        """Dual coefficients (rows, outputs) and intercepts, by one Cholesky factorisation."""
        return solve_together([self], [targets], time)[0]

    def solve_by_spectrum(
        self, targets: torch.Tensor, time: FlowTime
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The same by an eigendecomposition: ten times the cost, but it can leave noise out."""
        values, vectors = self._spectrum
        gain = gains(values[:, None], values.new_tensor(time))
        flowed = vectors @ (gain * (vectors.T @ self._centre(targets)))
        return self._finish(flowed, targets)

    def predict(self, cross: torch.Tensor, targets: torch.Tensor, time: FlowTime) -> torch.Tensor:
        """Predictions for new rows. `cross` is the kernel between them and the batch."""
        alpha, intercept = self.solve(targets, time)
        return cross @ alpha + intercept

    def path(self, cross: torch.Tensor, targets: torch.Tensor) -> Path:
        """The same at any time, from one spectrum."""
        values, vectors = self._spectrum
        # What `_finish` does to each solution is done to the kernel instead, once for all times.
        centred = cross - self.column_means
        basis = (centred - (centred @ self.shares)[:, None]) * self.roots.T @ vectors
        return Path(values, self._centre(targets).T @ vectors, basis, self.shares @ targets)

    @cached_property
    def _spectrum(self) -> tuple[torch.Tensor, torch.Tensor]:
        values, vectors = torch.linalg.eigh(self.matrix)
        # Rounding that pushed one eigenvalue below zero has pushed others as far above it.
        n_noise = int((values <= max(self.noise, -2 * float(values[0]))).sum())
        return values[n_noise:], vectors[:, n_noise:]

    def _centre(self, targets: torch.Tensor) -> torch.Tensor:
        return self.roots * (targets - self.shares @ targets)

    def _finish(
        self, flowed: torch.Tensor, targets: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        # Coefficients that sum to zero apply to the kernel as it is, without centring.
        alpha = self.roots * flowed
        alpha -= self.shares[:, None] * alpha.sum(dim=0)
        return alpha, self.shares @ targets - self.column_means @ alpha


def gains(values: torch.Tensor, time: torch.Tensor) -> torch.Tensor:
    return -torch.expm1(-time * values) / values


def solve_together(
    flows: Sequence[BatchFlow], targets: Sequence[torch.Tensor], time: FlowTime, slack: float = 1
) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """`BatchFlow.solve` for batches of one size. One alone would leave most of a GPU idle.

    `slack` is a factor on the rounding that a solution may carry.
    """
    if not isinstance(time, tuple):
        return _solve_at(flows, targets, time, slack)
    if len(set(time)) > _MOST_SERIES:
        return [flow.solve_by_spectrum(own, time) for flow, own in zip(flows, targets, strict=True)]
    solutions = [(torch.empty_like(own), torch.empty_like(own[0])) for own in targets]
    for shared in set(time):
        columns = np.flatnonzero(np.equal(time, shared))
        parts = _solve_at(flows, [own[:, columns] for own in targets], shared, slack)
        for (alpha, intercept), part in zip(solutions, parts, strict=True):
            alpha[:, columns], intercept[columns] = part
    return solutions


def _solve_at(
    flows: Sequence[BatchFlow], targets: Sequence[torch.Tensor], time: float, slack: float
) -> list[tuple[torch.Tensor, torch.Tensor]]:
    starts = torch.stack([flow._centre(own) for flow, own in zip(flows, targets, strict=True)])
    dtype = flows[0].series_dtype
    if _SHIFT * time * float(flows[0].trace) > _MOST_FLOAT32_CONDITION:
        dtype = torch.float64
    matrices = flows[0].matrix.new_empty(len(flows), *flows[0].matrix.shape, dtype=dtype)
    for matrix, flow in zip(matrices, flows, strict=True):
        matrix.copy_(flow.matrix)
    series = _flow_by_series(matrices, starts.to(dtype), time)
    solutions = []
    for flow, own, start, flowed in zip(flows, targets, starts, series, strict=True):
        # Along a null vector of K the flow grows as t. That adds nothing to any prediction, except
        # through rounding; where it would show, use the truncated eigendecomposition.
        tolerance = slack * flow.precision ** (1 / 3) * float(start.norm())
        if flowed is None or flow.noise * float(flowed.norm()) > tolerance:
            solutions.append(flow.solve_by_spectrum(own, time))
        else:
            solutions.append(flow._finish(flowed, own))
    return solutions


def _flow_by_series(
    matrices: torch.Tensor, start: torch.Tensor, time: float
) -> list[torch.Tensor | None]:
    """Each phi(K) @ start as a series in (I + _SHIFT t K)^-1, or None where that is not safe.

    Overwrites `matrices`.
    """
    matrices.mul_(_SHIFT * time).diagonal(dim1=1, dim2=2).add_(1)
    factor, failed = torch.linalg.cholesky_ex(matrices)
    if failed.all():
        return [None] * len(matrices)

    def apply_inverse(vectors: torch.Tensor) -> torch.Tensor:
        # torch.cholesky_solve would copy the factor each time, which takes longer than the solve.
        halfway = torch.linalg.solve_triangular(factor, vectors, upper=False)
        return torch.linalg.solve_triangular(factor.mT, halfway, upper=True)

    first, second, *others = _series_coefficients(_N_TERMS[start.dtype])
    previous, current = start, 2 * apply_inverse(start) - start
    total = first * previous + second * current
    for coefficient in others:
        previous, current = current, 4 * apply_inverse(current) - 2 * current - previous
        total += coefficient * current
    safe = (failed == 0) & (current.norm(dim=(1, 2)) <= _MOST_GROWTH * start.norm(dim=(1, 2)))
    flowed = time * apply_inverse(total).double()
    return [own if is_safe else None for own, is_safe in zip(flowed, safe.tolist(), strict=True)]


@cache
def _series_coefficients(n_terms: int) -> list[float]:
    def reduced_phi(point: Any) -> Any:
        s = (point + 1) / 2
        scaled_eigenvalue = (1 / s - 1) / _SHIFT
        return -np.expm1(-scaled_eigenvalue) / (scaled_eigenvalue * s)

    return np.polynomial.chebyshev.chebinterpolate(reduced_phi, n_terms - 1).tolist()
