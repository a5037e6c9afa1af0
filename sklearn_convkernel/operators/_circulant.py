"""A periodic convolution as one small matrix per frequency, its symbol F(w).

Nearly everything is read from G(w) = F(w)^H F(w), a Fourier series over the filter's
autocorrelations. Summing that series costs far less than a matrix product per frequency.
"""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import torch

from .._runtime.memory import CACHE_VALUES, HOST, TILE_VALUES, require_memory, spans
from ._geometry import flat_indices, tensor_product
from ._tensors import (
    Piece,
    constant,
    eigvalsh,
    exceeds,
    excess_projectors,
    gain_at_top,
    index,
    svdvals,
)

# Squaring costs a small singular value half its digits. Below this share of the large ones, an
# eigenvalue of G would keep fewer than six, and the symbol itself is decomposed.
_SMALLEST_TRUSTED_EIGENVALUE = 1e-10
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


class Ring(NamedTuple):
    """One axis of a circulant: taps at `offsets` on a ring of `stride * points` pixels."""

    offsets: np.ndarray
    stride: int
    points: int


class Circulant:
    """The frequencies of a periodic convolution, and where its taps go in the symbol.

    The phases of a stride become input channels. Frequencies that only repeat others, through a
    dilation or as their conjugates, are left out and counted in `counts`.
    """

    def __init__(self, rings: Sequence[Ring]) -> None:
        phases, slots, shifts, grid = [], [], [], []
        for offsets, stride, points in rings:
            shift, phase = np.divmod(offsets, stride)
            period = math.gcd(points, *shift)
            distinct, slot = np.unique(shift % points // period, return_inverse=True)
            phases.append(np.unique(phase, return_inverse=True)[1])
            slots.append(slot)
            shifts.append(distinct)
            grid.append(points // period)
        self.grid = np.array(grid)
        self.shifts = _combinations(shifts)
        self.n_phases = math.prod(int(phase.max()) + 1 for phase in phases)
        self.places = flat_indices(slots, map(len, shifts)) * self.n_phases + flat_indices(
            phases, (phase.max() + 1 for phase in phases)
        )
        differences = [np.unique(s - s[:, None], return_inverse=True) for s in shifts]
        self.lags = _combinations([lags for lags, _ in differences])
        self._lag_tables = [(len(lags), table) for lags, table in differences]

        require_memory(
            8 * (3 * len(grid) + 6) * math.prod(grid),
            HOST,
            f"A grid of {math.prod(grid):,} frequencies",
            "Lower input_size.",
        )
        frequencies = _combinations([np.arange(points) for points in grid])
        own = np.arange(len(frequencies))
        conjugate = np.ravel_multi_index(tuple((-frequencies % self.grid).T), grid)
        kept = own[own <= conjugate]
        # In a scattered order, a search for the largest norm finds few new records.
        kept = kept[np.argsort(np.arange(len(kept)) * _GOLDEN_RATIO % 1)]
        self.frequencies = frequencies[kept]
        repeats = math.prod(ring.points for ring in rings) // len(frequencies)
        self.counts = np.where(kept == conjugate[kept], repeats, 2 * repeats)

    @property
    def squared_gain(self) -> float:
        """The largest factor by which the map from taps to this operator grows a squared norm."""
        return float(self.counts.sum() * np.bincount(self.places).max())

    def values_per_bank(self, banks: torch.Tensor) -> int:
        rows, columns = banks.shape[1], banks.shape[2] * self.n_phases
        return (len(self.lags) + 4) * min(rows, columns) ** 2 + len(self.shifts) * rows * columns

    def n_matrix_values(self, banks: torch.Tensor) -> int:
        return len(self.frequencies) * banks.shape[1] * banks.shape[2] * self.n_phases

    def thinned(self, points_per_shift: int) -> Self:
        """The same operator at an evenly spread few of its frequencies."""
        chosen = []
        for points, degree in zip(self.grid, self.shifts.max(axis=0), strict=True):
            few = max(1, points_per_shift * degree)
            on_axis = np.full(points, 1.5 * few > points)
            on_axis[np.rint(np.arange(few) * points / few).astype(int) % points] = True
            chosen.append(on_axis)
        kept = tensor_product(chosen)[np.ravel_multi_index(tuple(self.frequencies.T), self.grid)]
        thin = copy.copy(self)
        thin.frequencies, thin.counts = self.frequencies[kept], self.counts[kept]
        return thin

    def tap_waves(self) -> np.ndarray:
        """Each tap's factor in the symbol's columns of each phase: (frequencies, taps, phases)."""
        slots, phases = np.divmod(self.places, self.n_phases)
        angles = 2 * math.pi * (self.frequencies / self.grid) @ self.shifts[slots].T
        return np.exp(1j * angles)[..., None] * np.eye(self.n_phases)[phases]

    def singular_values(self, banks: torch.Tensor, done: Callable[[int], object]) -> torch.Tensor:
        """The values, (banks, frequencies, values), each to be taken `counts` times."""
        taps = self._polyphase(banks)
        mean_eigenvalues = taps.square().sum(dim=(1, 2, 3))[:, None] / taps.shape[3]
        values = taps.new_empty(len(taps), len(self.frequencies), taps.shape[3])
        ill_conditioned = False
        for part, _, packed in self._packed_grams(taps):
            if not ill_conditioned:
                eigenvalues = eigvalsh(_unpack(packed))
                values[:, part] = eigenvalues.clamp(min=0).sqrt()
                large = torch.maximum(eigenvalues[..., -1], mean_eigenvalues)
                doubtful = (eigenvalues[..., 0] < _SMALLEST_TRUSTED_EIGENVALUE * large).any(dim=1)
                # Dead channels are singular at every frequency. Other filters may be so at zero.
                ill_conditioned = part.start > 0 and bool(doubtful.all())
            if doubtful.any():
                symbols = self._symbols(taps[doubtful], self.frequencies[part])
                values[doubtful, part] = svdvals(symbols)
            done(len(banks) * (part.stop - part.start))
        return values

    def norm(self, banks: torch.Tensor) -> torch.Tensor:
        """The largest singular value of each bank. Differentiable."""
        taps = self._polyphase(banks)
        records = taps.new_zeros(len(taps))
        peaks = torch.zeros_like(records, dtype=torch.long)
        for part, _, packed in self._packed_grams(taps.detach()):
            best, at = _top_eigenvalues(packed, records).max(dim=1)
            peaks = torch.where(best > records, at + part.start, peaks)
            records = torch.maximum(records, best)
        if not taps.requires_grad:
            return records.sqrt()
        at_peaks = self.frequencies[peaks.cpu().numpy()][:, None]
        gains = gain_at_top(self._symbols(taps, at_peaks)[:, 0])
        return records.sqrt() + (gains - gains.detach())

    def excess(
        self, banks: torch.Tensor, limits: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The squared distance of the operator from its clipped self, and half its gradient."""
        taps = self._polyphase(banks)
        n_banks, _, _, side = taps.shape
        distances = taps.new_zeros(n_banks)
        by_lag = taps.new_zeros(n_banks, len(self.lags), side * side)
        for part, waves, packed in self._packed_grams(taps):
            where, grams = _above(packed, limits.square())
            if len(grams):
                projectors, excess = excess_projectors(grams, limits[where[0]])
                counts = constant(self.counts[part], taps)
                packed.zero_()[where] = projectors.real + projectors.imag
                by_lag.baddbmm_(
                    (waves.T * counts).expand(n_banks, -1, -1), packed.flatten(start_dim=2)
                )
                table = packed.new_zeros(packed.shape[:2])
                table[where] = excess.square().sum(dim=1)
                distances += table @ counts
        by_lag = by_lag.unflatten(2, (side, side))
        by_lag = (by_lag + by_lag.flip(1).mT) / 2
        gradient = torch.zeros_like(taps)
        for slot in range(len(self.shifts)):
            factors = by_lag[:, index(self._lags_from(slot), taps)].transpose(1, 2).flatten(2)
            gradient.flatten(2).baddbmm_(taps[:, :, slot], factors)
        return distances, self._gather(gradient, banks)

    def matrices(self, banks: torch.Tensor) -> Iterator[Piece]:
        """The symbols, in runs of frequencies that do not depend on the number of banks."""
        taps = self._polyphase(banks)

        def adjoint(frequencies: np.ndarray, symbols: torch.Tensor) -> torch.Tensor:
            angles, symbols = (
                self._angles(frequencies, self.shifts, taps).T,
                symbols.transpose(1, 2),
            )
            parts = angles.cos().to(taps) @ symbols.real + angles.sin().to(taps) @ symbols.imag
            return self._gather(parts, banks)

        for part in spans(len(self.frequencies), CACHE_VALUES // taps[0, :, 0].numel()):
            frequencies, counts = self.frequencies[part], constant(self.counts[part], taps)
            yield Piece(self._symbols(taps, frequencies), counts, partial(adjoint, frequencies))

    def _is_wide(self, banks: torch.Tensor) -> bool:
        return banks.shape[1] < banks.shape[2] * self.n_phases

    def _polyphase(self, banks: torch.Tensor) -> torch.Tensor:
        """The symbol's coefficients, turned to be tall: (banks, rows, shifts, columns)."""
        taps = banks.new_zeros(*banks.shape[:3], len(self.shifts) * self.n_phases)
        taps = taps.index_add(3, index(self.places, banks), banks).unflatten(3, (-1, self.n_phases))
        taps = taps.transpose(2, 3).flatten(3)
        return (taps.transpose(1, 3) if self._is_wide(banks) else taps).contiguous()

    def _gather(self, taps: torch.Tensor, banks: torch.Tensor) -> torch.Tensor:
        """The adjoint of `_polyphase`."""
        taps = taps.transpose(1, 3) if self._is_wide(banks) else taps
        taps = taps.unflatten(3, (-1, self.n_phases)).transpose(2, 3).flatten(3)
        return taps[..., index(self.places, banks)]

    def _lags_from(self, slot: int) -> np.ndarray:
        """For every shift, the index of its lag behind the shift in `slot`."""
        lengths, tables = zip(*self._lag_tables, strict=True)
        per_axis = np.unravel_index(slot, [len(table) for table in tables])
        return flat_indices((t[at] for t, at in zip(tables, per_axis, strict=True)), lengths)

    def _angles(
        self, frequencies: np.ndarray, steps: np.ndarray, like: torch.Tensor
    ) -> torch.Tensor:
        like = like.new_empty(0, dtype=torch.float64)
        return constant(frequencies * (2 * math.pi / self.grid), like) @ constant(steps.T, like)

    def _symbols(self, taps: torch.Tensor, frequencies: np.ndarray) -> torch.Tensor:
        """F at frequencies that all banks share, or that each has: (banks, frequencies, ...)."""
        angles = self._angles(frequencies, self.shifts, taps)[..., None, :, :]
        real, imaginary = (wave.to(taps.dtype) @ taps for wave in (angles.cos(), angles.sin()))
        return torch.complex(real, imaginary).transpose(1, 2)

    def _packed_grams(
        self, taps: torch.Tensor
    ) -> Iterator[tuple[slice, torch.Tensor, torch.Tensor]]:
        """Re G + Im G, for runs of frequencies that grow in length, with the waves that gave it.

        One part is symmetric and one antisymmetric, so their sum holds both, and a real matrix
        product with cos + sin gives it.
        """
        n_banks, _, _, side = taps.shape
        by_lag = self._autocorrelations(taps)
        budget = CACHE_VALUES if taps.device.type == "cpu" else 8 * TILE_VALUES
        longest = max(4, budget // max(n_banks * side * side, len(self.lags)))
        for part in _growing_spans(len(self.frequencies), longest):
            angles = self._angles(self.frequencies[part], self.lags, taps)
            waves = (math.sqrt(2) * angles.sub_(math.pi / 4).cos_()).to(taps.dtype)
            yield part, waves, (waves @ by_lag.flatten(2)).unflatten(2, (side, side))

    def _autocorrelations(self, taps: torch.Tensor) -> torch.Tensor:
        """The coefficients of G: (banks, lags, side, side). Opposite lags have transposed ones."""
        n_banks, _, n_shifts, side = taps.shape
        by_lag = taps.new_zeros(n_banks, len(self.lags), side, side)
        for slot in range(n_shifts):
            products = taps[:, :, slot].mT @ taps[:, :, slot:].flatten(2)
            lags = index(self._lags_from(slot)[slot:], taps)
            by_lag.index_add_(1, lags, products.unflatten(2, (-1, side)).transpose(1, 2))
        middle = len(self.lags) // 2
        by_lag[:, :middle] = by_lag[:, middle + 1 :].flip(1).mT
        return by_lag


def _unpack(packed: torch.Tensor) -> torch.Tensor:
    turned = packed.mT.contiguous()
    return torch.complex(packed + turned, packed - turned).div_(2)


def _above(
    packed: torch.Tensor, levels: torch.Tensor
) -> tuple[tuple[torch.Tensor, torch.Tensor], torch.Tensor]:
    """The banks and frequencies at which G rises above the bank's level, and G there."""
    frobenius = torch.linalg.vector_norm(packed, dim=(2, 3))
    banks, frequencies = (frobenius > levels[:, None]).nonzero(as_tuple=True)
    grams = _unpack(packed[banks, frequencies])
    over = exceeds(grams, levels[banks])
    return (banks[over], frequencies[over]), grams[over]


def _top_eigenvalues(packed: torch.Tensor, levels: torch.Tensor) -> torch.Tensor:
    """Those of G at each bank and frequency. Any under the bank's level may be given as 0."""
    if packed.shape[2] == 1:
        return packed[..., 0, 0]
    tops = packed.new_zeros(packed.shape[:2])
    where, grams = _above(packed, levels)
    if len(grams):
        tops[where] = eigvalsh(grams)[:, -1]
    return tops


def _growing_spans(length: int, longest: int) -> list[slice]:
    parts, start = [], 0
    while start < min(length, longest):
        parts.append(slice(start, min(length, 2 * start + 1)))
        start = parts[-1].stop
    return parts + [slice(start + s.start, start + s.stop) for s in spans(length - start, longest)]


def _combinations(values: Sequence[np.ndarray]) -> np.ndarray:
    """Every combination of one value per axis, in row-major order: (combinations, axes)."""
    return np.stack(np.meshgrid(*values, indexing="ij"), axis=-1).reshape(-1, len(values))
