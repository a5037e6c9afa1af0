"""The iterations that bring the norm of an operator, linear in its filter, down to a limit."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from .._runtime.memory import TILE_VALUES, require_memory, spans
from ._certificate import Operator
from ._circulant import Circulant
from ._tensors import exceeds, excess_projectors, inner, length, per_bank

# Most of the way is made on a few frequencies, at this many per step of the filter's length.
_COARSE_GRIDS = (4, 8)
# ADMM's penalty. On random filters, 10 and 100 took up to three times as many steps.
_PENALTY = 30


@dataclass
class Descent:
    """Banks on their way from `first`, each with its own limit and its own count of steps."""

    first: torch.Tensor
    limits: torch.Tensor
    live_taps: torch.Tensor
    max_iter: int
    tol: float
    on_step: Callable[[], object]

    def __post_init__(self) -> None:
        self.banks = self.first.clone()
        self.everything = torch.arange(len(self.first), device=self.first.device)
        self.n_steps = torch.zeros_like(self.everything)
        # The norms over their limits, before and after each step.
        self.history = self.limits.new_ones(len(self.first), 1)

    def alternate(self, operator: Operator) -> None:
        """Sedghi's method: clip the operator's singular values, and crop back to the filter."""
        self._descend(operator, self.tol, extrapolate=False)

    def extrapolate(self, operator: Operator) -> None:
        """Go on in the same direction, to a plane that has every feasible filter behind it."""
        if isinstance(operator, Circulant):
            grids = {len((thin := operator.thinned(n)).counts): thin for n in _COARSE_GRIDS}
            grids.pop(len(operator.counts), None)
            for coarse in grids.values():
                self._descend(coarse, self.tol / 2, extrapolate=True)
        self._descend(operator, self.tol, extrapolate=True)

    def approach_nearest(self, operator: Operator) -> None:
        """Improve on the extrapolated result by ADMM, until no filter can be `tol` nearer."""
        n_values = operator.n_matrix_values(self.first)
        require_memory(
            3 * n_values * self.first.element_size(),
            self.first.device,
            "The multipliers of method='nearest'",
            "Use method='extrapolated', or a smaller input_size.",
        )
        self.extrapolate(operator)
        self.banks /= per_bank(self.history[:, -1].clamp(min=1))
        for tile in spans(len(self.first), TILE_VALUES // n_values):
            self._run_admm(operator, self.everything[tile])
        self._measure(operator, self.everything, self.banks)

    def _descend(self, operator: Operator, tol: float, extrapolate: bool) -> None:
        active = self.everything
        while True:
            ratios = self._measure(operator, active, self.banks[active])
            active = active[(ratios > 1 + tol) & (self.n_steps[active] < self.max_iter)]
            if not len(active):
                return
            distances, gradients = operator.excess(self.banks[active], self.limits[active])
            gradients *= self.live_taps
            if extrapolate:
                lengths = (distances / inner(gradients, gradients)).nan_to_num(0, 0, 0)
                self.banks[active] -= gradients * per_bank(lengths.to(gradients))
            else:
                self.banks[active] -= gradients / operator.squared_gain
            self._count_step(active)

    def _run_admm(self, operator: Operator, active: torch.Tensor) -> None:
        banks, pull = self.first[active], torch.zeros_like(self.first[active])
        multipliers: dict[int, torch.Tensor] = {}
        least = torch.zeros_like(self.limits[active])
        unsettled = self.n_steps[active] < self.max_iter
        while unsettled.any():
            active, banks, pull, least = (t[unsettled] for t in (active, banks, pull, least))
            multipliers = {piece: values[unsettled] for piece, values in multipliers.items()}
            first, limits, last_pull = self.first[active], self.limits[active], pull
            pull, nuclear_norms = _update_multipliers(operator, banks, limits, multipliers)
            pull *= self.live_taps
            # The multipliers, too, give a plane that has every feasible filter behind it.
            to_plane = (inner(pull, first) - limits * nuclear_norms) / length(pull)
            least = torch.fmax(least, to_plane.to(least))
            banks = banks - (2 * pull - last_pull) / operator.squared_gain
            banks = (first + _PENALTY * banks) / (1 + _PENALTY)

            self._count_step(active)
            feasible = banks / per_bank(self._measure(operator, active, banks).clamp(min=1))
            nearer = length(feasible - first) < length(self.banks[active] - first)
            self.banks[active[nearer]] = feasible[nearer]
            unsettled = length(self.banks[active] - first) > (1 + self.tol) * least
            unsettled &= self.n_steps[active] < self.max_iter

    def _count_step(self, active: torch.Tensor) -> None:
        self.n_steps[active] += 1
        self.history = repeat_last(self.history, int(self.n_steps.max()) + 1)
        self.on_step()

    def _measure(
        self, operator: Operator, active: torch.Tensor, banks: torch.Tensor
    ) -> torch.Tensor:
        ratios = operator.norm(banks) / self.limits[active]
        steps = torch.arange(self.history.shape[1], device=banks.device)
        from_now_on = steps >= self.n_steps[active, None]
        self.history[active] = torch.where(from_now_on, ratios[:, None], self.history[active])
        return ratios


def repeat_last(table: torch.Tensor, n_columns: int) -> torch.Tensor:
    return torch.cat([table, table[:, -1:].expand(-1, n_columns - table.shape[1])], dim=1)


def _update_multipliers(
    operator: Operator,
    banks: torch.Tensor,
    limits: torch.Tensor,
    multipliers: dict[int, torch.Tensor],
) -> tuple[torch.Tensor, torch.Tensor]:
    """Set each P to what clipping takes off F + P. Returns their adjoint and nuclear norm."""
    pull, nuclear_norms = torch.zeros_like(banks), torch.zeros_like(limits)
    for piece, (matrices, counts, adjoint) in enumerate(operator.matrices(banks)):
        shape = matrices.shape
        shifted = (matrices + multipliers.get(piece, 0)).flatten(0, 1)
        levels = limits.repeat_interleave(shape[1])
        grams = shifted.mH @ shifted
        over = exceeds(grams, levels.square())
        taken, sums = torch.zeros_like(shifted), torch.zeros_like(levels)
        if over.any():
            projectors, excess = excess_projectors(grams[over], levels[over])
            taken[over], sums[over] = shifted[over] @ projectors, excess.sum(dim=1)
        multipliers[piece] = taken.reshape(shape)
        pull += adjoint(multipliers[piece] * counts[:, None, None])
        nuclear_norms += sums.view(shape[:2]) @ counts
    return pull, nuclear_norms
