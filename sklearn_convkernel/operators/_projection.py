"""Capping filters, so that the certificate holds for the rounded weights that are returned."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .._runtime.precision import full_precision
from .._runtime.progress import Verbose, progress
from .._sklearn.parameters import check_choice, check_integer, check_number
from ._borders import border_depth
from ._certificate import Bounds, Majorant, bank_tiles, certify, choose_majorant
from ._geometry import Geometry
from ._iterations import Descent, repeat_last
from ._probable import HEADROOM, Chance, tighten
from ._tensors import constant, length, normalize, per_bank, slack

METHODS = {
    "extrapolated": Descent.extrapolate,
    "alternating": Descent.alternate,
    "nearest": Descent.approach_nearest,
}
MAX_ITER = 200
TOL = 3e-3


class Projection(NamedTuple):
    """Per filter: the result, its certified norm, and the norm before and after each step."""

    filters: torch.Tensor
    bounds: torch.Tensor
    history: torch.Tensor


@dataclass(frozen=True)
class Cap:
    max_norm: float
    method: str = "extrapolated"
    max_iter: int = MAX_ITER
    tol: float = TOL
    chance: Chance | None = None

    def __post_init__(self) -> None:
        check_number("max_norm", self.max_norm)
        check_choice("method", self.method, METHODS)
        check_integer("max_iter", self.max_iter, 0)
        check_number("tol", self.tol, allow_zero=True)

    def apply(
        self,
        filters: torch.Tensor,
        geometry: Geometry,
        gains: torch.Tensor | None = None,
        verbose: Verbose = False,
    ) -> Projection:
        """Cap a stack of filters, or their products with `gains`, in the dtype that they have."""
        banks = geometry.split(filters)
        gains = filters.new_ones((), dtype=torch.float64) if gains is None else gains
        gains = geometry.split(gains.expand_as(filters))
        majorant = choose_majorant(banks, geometry)
        tiles = []
        with (
            full_precision(banks.device),
            progress(None, "Capping norms", verbose, len(banks)) as bar,
        ):
            for tile in bank_tiles(majorant.operator, banks):
                tiles.append(
                    self._cap(banks[tile], gains[tile], geometry, majorant, lambda: bar.update(0))
                )
                bar.update(tile.stop - tile.start)
        results, bounds, histories = zip(*tiles, strict=True)
        n_columns = max(history.shape[1] for history in histories)
        history = torch.cat([repeat_last(history, n_columns) for history in histories])
        return Projection(
            torch.cat(results).reshape(filters.shape),
            torch.cat(bounds).view(len(filters), -1).amax(dim=1),
            history.view(len(filters), -1, n_columns).amax(dim=1),
        )

    def _cap(
        self,
        banks: torch.Tensor,
        gains: torch.Tensor,
        geometry: Geometry,
        majorant: Majorant,
        on_step: Callable[[], object],
    ) -> Projection:
        max_norm = float(self.max_norm)
        bounds, norms = _bounds(banks.double() * gains, geometry, majorant, self.chance)
        over = bounds > max_norm
        if not over.any():
            return Projection(banks, bounds, bounds[:, None])
        start, gains, shrink = banks[over].double(), gains[over], max_norm / bounds[over]

        # The steps need not be exact, since the certificate comes after them.
        working = torch.promote_types(banks.dtype, torch.float32)
        live_taps = constant(geometry.live_taps(), start)
        first, scales = normalize(start * gains * live_taps)
        limits = (shrink * norms[over] / scales).clamp(min=torch.finfo(working).eps)
        first, limits, live_taps = (tensor.to(working) for tensor in (first, limits, live_taps))
        descent = Descent(first, limits, live_taps, self.max_iter, self.tol, on_step)
        METHODS[self.method](descent, majorant.operator)

        ratios = descent.history.double()
        steps = (descent.banks - first) * per_bank(scales)
        moved = start + torch.where(gains != 0, steps / gains, 0)
        moved *= per_bank((1 - 2 * slack(working)) / ratios[:, -1].clamp(min=1))
        if self.chance is None and border_depth(banks, geometry, majorant):
            # That certificate does not fall in step with the circulant, which the steps clip.
            reached = _bounds(moved * gains, geometry, majorant, None).upper
            moved *= per_bank(((1 - 2 * slack(working)) * max_norm / reached).clamp(max=1))
        rescaled = start * per_bank(shrink) * (1 - slack(torch.float64))
        is_nearer = length((moved - start) / per_bank(scales)) < length(
            (rescaled - start) / per_bank(scales)
        )

        history = bounds[:, None].repeat(1, ratios.shape[1])
        history[over, 1:] = max_norm * ratios[:, 1:]
        banks = banks.clone()
        banks[over], bounds[over] = _round_under_cap(
            torch.where(per_bank(is_nearer), moved, rescaled),
            banks.dtype,
            max_norm,
            lambda some, which: _bounds(some * gains[which], geometry, majorant, self.chance).upper,
            least_margin(banks.dtype, self.chance),
        )
        return Projection(banks, bounds, history)


def _bounds(
    banks: torch.Tensor, geometry: Geometry, majorant: Majorant, chance: Chance | None
) -> Bounds:
    upper, norms = certify(banks, geometry, majorant)
    return Bounds(tighten(upper, banks, geometry, majorant, chance, HEADROOM), norms)


def least_margin(dtype: torch.dtype, chance: Chance | None) -> float:
    """The share by which to aim under a cap, so that the check after rounding will pass."""
    return max(torch.finfo(dtype).eps, slack(torch.float64), HEADROOM / 2 if chance else 0)


def _round_under_cap(
    banks: torch.Tensor,
    dtype: torch.dtype,
    max_norm: float,
    bound: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
    margin: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Round to `dtype`, and shrink whatever is then not certified, until all of it is."""
    largest = torch.finfo(dtype).max
    rounded, bounds = torch.empty_like(banks, dtype=dtype), banks.new_zeros(len(banks))
    pending = torch.arange(len(banks), device=banks.device)
    while len(pending):
        rounded[pending] = banks[pending].clamp(-largest, largest).to(dtype)
        bounds[pending] = bound(rounded[pending].double(), pending)
        pending = pending[bounds[pending] > max_norm]
        banks[pending] *= per_bank(max_norm / bounds[pending]) * max(0, 1 - margin)
        margin *= 2
    return rounded, bounds
