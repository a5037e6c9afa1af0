"""Spectra of stacks of filters with bounds on their errors, and intervals round their norms."""

import math
from typing import NamedTuple

import torch

from .._runtime.memory import require_memory
from .._runtime.precision import full_precision
from .._runtime.progress import Verbose, progress
from ._certificate import ROUNDING_MARGIN, Majorant, bank_tiles, certify, choose_majorant
from ._dense import Dense
from ._geometry import Geometry
from ._matrix_free import block_size, largest_values
from ._periodic import Periodic, ring_points, squared_norms
from ._probable import Chance, tighten
from ._tensors import constant, index, normalize

METHODS = ("auto", "exact", "circulant", "optimal_circulant")

# The short side squared times the long side, summed over a stack: a few seconds of SVD.
_CHEAP_DENSE_COST = 2**33
_CHEAP_MATRIX_FREE_VALUES = 16


class Spectra(NamedTuple):
    values: torch.Tensor
    error_bounds: torch.Tensor
    filter_free_error_bound: float


class Norms(NamedTuple):
    value: torch.Tensor
    lower: torch.Tensor
    upper: torch.Tensor


def choose_method(filters: torch.Tensor, geometry: Geometry, n_values: int | None) -> str:
    banks = geometry.split(filters)
    is_cheap = (
        geometry.is_periodic
        or _is_cheap_dense(banks, geometry)
        or (n_values is not None and n_values <= _CHEAP_MATRIX_FREE_VALUES)
    )
    return "exact" if is_cheap else "circulant"


def count_values(filters: torch.Tensor, geometry: Geometry, method: str) -> int:
    """The length of a filter's whole spectrum."""
    banks = geometry.split(filters)
    if method == "exact":
        return geometry.groups * min(geometry.matrix_shape(banks))
    phases = math.prod(axis.stride for axis in geometry.axes)
    points = math.prod(map(ring_points, geometry.axes))
    return geometry.groups * points * min(banks.shape[1], banks.shape[2] * phases)


def compute_spectra(
    filters: torch.Tensor, geometry: Geometry, method: str, n_values: int, verbose: Verbose
) -> Spectra:
    """The `n_values` largest singular values of each filter, in descending order."""
    n_all = count_values(filters, geometry, method)
    n_kept = min(n_values, n_all // geometry.groups)
    require_memory(
        4 * 8 * len(filters) * geometry.groups * n_kept,
        filters.device,
        f"{n_values:,} singular values for each of {len(filters):,} filters",
        "Keep the largest few with n_values, or lower input_size.",
    )
    banks, scales = normalize(filters.double().flatten(2)[..., None])
    banks = geometry.split(banks.reshape(filters.shape))
    with full_precision(filters.device):
        if method != "exact" or geometry.is_periodic:
            periodic = Periodic(geometry, optimal=method == "optimal_circulant")
            values = _periodic_values(banks, periodic, n_kept, verbose)
            squared_errors = periodic.squared_distances(banks)
            filter_free = periodic.worst_relative_distance()
        elif prefers_matrix_free(banks, geometry, n_kept):
            values, squared_errors = _matrix_free_values(banks, geometry, n_kept, verbose)
            filter_free = math.inf
        else:
            values = _dense_values(banks, geometry, n_kept, verbose)
            squared_errors, filter_free = banks.new_zeros(len(banks)), 0.0
        errors, sizes = (
            squares.view(len(filters), -1).sum(dim=1).sqrt()
            for squares in (squared_errors, squared_norms(banks, geometry))
        )
    values = values.reshape(len(filters), -1)
    if geometry.groups > 1:
        values = values.topk(n_values).values
    return Spectra(
        values * scales[:, None], torch.where(errors > 0, errors / sizes, 0), filter_free
    )


def compute_norms(
    filters: torch.Tensor,
    geometry: Geometry,
    verbose: Verbose,
    dense: bool = False,
    chance: Chance | None = None,
) -> Norms:
    """The norm of each filter's true operator, and a certified interval round it.

    With `dense`, write the matrices out wherever that is cheap for the whole stack.
    """
    banks = geometry.split(filters.double())
    majorant = choose_majorant(banks, geometry)
    if dense and not majorant.is_exact and _is_cheap_dense(banks, geometry):
        majorant = Majorant(Dense(geometry), 1.0, is_exact=True)
    with full_precision(filters.device):
        upper, value = certify(banks, geometry, majorant)
        upper = tighten(upper, banks, geometry, majorant, chance)
        if not majorant.is_exact:
            banks, scales = normalize(banks * constant(geometry.live_taps(), banks))
            value = largest_values(banks, geometry, 1, verbose)[:, 0] * scales
    # The value is the gain of an actual input, which only rounding can put above the norm.
    value, upper = (t.view(len(filters), -1).amax(dim=1) for t in (value, upper))
    value = torch.minimum(value, upper)
    return Norms(value, value * (1 - ROUNDING_MARGIN), upper)


def upper_bounds(
    filter_: torch.Tensor, geometry: Geometry, chance: Chance | None, headroom: float = 0.0
) -> torch.Tensor:
    """A bound on the norm of each group of one float64 filter."""
    banks = geometry.split(filter_[None])
    majorant = choose_majorant(banks, geometry)
    with full_precision(banks.device):
        certificates = certify(banks, geometry, majorant).upper
        return tighten(certificates, banks, geometry, majorant, chance, headroom)


def _is_cheap_dense(banks: torch.Tensor, geometry: Geometry) -> bool:
    short, long = sorted(geometry.matrix_shape(banks))
    # Writing the matrix out costs about as much as a short side of 64.
    return len(banks) * short * long * (short + 64) <= _CHEAP_DENSE_COST


def prefers_matrix_free(banks: torch.Tensor, geometry: Geometry, n_values: int) -> bool:
    """Whether few enough values are wanted of a large enough matrix."""
    return min(geometry.matrix_shape(banks)) > max(256, 48 * block_size(n_values))


def _periodic_values(
    banks: torch.Tensor, periodic: Periodic, n_kept: int, verbose: Verbose
) -> torch.Tensor:
    circulant, taps = periodic.circulant, periodic.taps(banks)
    n_frequencies = len(circulant.counts)
    values = banks.new_zeros(len(banks), n_kept)
    tiles = bank_tiles(circulant, taps, n_frequencies * min(banks.shape[1:3]))
    with progress(None, "Singular values", verbose, len(banks) * n_frequencies) as bar:
        for tile in tiles:
            distinct = circulant.singular_values(taps[tile], bar.update)
            ranked, order = distinct.flatten(1).sort(descending=True)
            ends = index(circulant.counts, taps)[order // distinct.shape[2]].cumsum(dim=1)
            # A stride that skips pixels leaves zeros at the end.
            places = torch.arange(min(n_kept, int(ends[0, -1])), device=banks.device)
            chosen = torch.searchsorted(ends, places.repeat(len(ends), 1), right=True)
            values[tile, : len(places)] = ranked.gather(1, chosen)
    return values


def checked_dense(banks: torch.Tensor, geometry: Geometry, way_out: str) -> Dense:
    rows, columns = geometry.matrix_shape(banks)
    require_memory(
        4 * 8 * rows * columns,
        banks.device,
        f"Decomposing the layer's {rows:,} by {columns:,} matrix",
        way_out,
    )
    return Dense(geometry)


def _dense_values(
    banks: torch.Tensor, geometry: Geometry, n_kept: int, verbose: Verbose
) -> torch.Tensor:
    way_out = "Ask for the largest few values with n_values, or use method='circulant'."
    dense = checked_dense(banks, geometry, way_out)
    tiles = progress(bank_tiles(dense, banks), "Singular values", verbose)
    return torch.cat([dense.singular_values(banks[tile])[:, :n_kept] for tile in tiles])


def _matrix_free_values(
    banks: torch.Tensor, geometry: Geometry, n_kept: int, verbose: Verbose
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each true value lies between the one found and the certificate of the largest."""
    unit, scales = normalize(banks * constant(geometry.live_taps(), banks))
    values = largest_values(unit, geometry, n_kept, verbose) * scales[:, None]
    upper = certify(banks, geometry, choose_majorant(banks, geometry)).upper
    return values, (upper[:, None] - values).square().sum(dim=1)
