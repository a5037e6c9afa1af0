"""The parametrization that scales a tensor, so that the layers it belongs to have given norms."""

from typing import Any

import torch
from torch import nn

from ..layers import Job
from ..operators import Chance, least_margin
from ._constraint import Constraint
from ._opaque import Opaque, Remembered, working

# A learned gain's logarithm moves this many times as fast as a weight does.
_GAIN_SPEED = 5


class Sizes:
    """The further constraints of each size that has run, and the number of the present one."""

    def __init__(self) -> None:
        self.constraints: dict[int, list[Constraint]] = {0: []}
        self.certified, self.present = Remembered(), 0


class SpectralNorm(Opaque):
    """Scales a tensor until the largest of its layers' norms, each over its cap, is 1.

    With a learned gain it is then that gain.
    """

    first_gain: torch.Tensor
    gain: Any

    def __init__(
        self,
        jobs: list[Job],
        tensor: torch.Tensor,
        n_runs: int = 1,
        failure_probability: float | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.n_runs, self.failure_probability, self.seed = n_runs, failure_probability, seed
        self.constraints: Any = nn.ModuleList(self._constraints(jobs, tensor))
        self.sizes, self.gain = Sizes(), None

    def add_size(self, number: int, jobs: list[Job], tensor: torch.Tensor) -> None:
        self.sizes.constraints[number] = self._constraints(jobs, tensor)

    def learn_gain(self, tensor: torch.Tensor, start: float | None) -> None:
        """With no `start`, from the gain at which the tensor stays as it is."""
        start = start or 1 / self._certify(tensor.detach(), 0)
        first = tensor.new_full((), start, dtype=working(tensor.dtype))
        self.register_buffer("first_gain", first)
        self.gain = nn.Parameter(torch.zeros_like(first), tensor.requires_grad)

    def log_gain(self) -> torch.Tensor:
        return self.first_gain.log() + _GAIN_SPEED * self.gain

    def forward(self, tensor: torch.Tensor) -> torch.Tensor:
        size = self.sizes.present
        if self.training:
            factor = self._estimated_factor(tensor, size, self.n_runs)
        else:
            inputs = [tensor, *(part for each in self.constraints for part in each.inputs())]
            factor = self.opaque(inputs, size, 1)[0]
            if torch.is_grad_enabled() and any(part.requires_grad for part in inputs):
                # The value is the certificate's, and the gradient the estimate's.
                estimated = self._estimated_factor(tensor, size, n_runs=0)
                factor = factor * (estimated / estimated.detach())
        return _scaled(tensor, factor if self.gain is None else factor * self.log_gain().exp())

    def right_inverse(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def compute(self, inputs: list[torch.Tensor], setting: int) -> torch.Tensor:
        factor = self.sizes.certified(inputs, setting, lambda: self._certify(inputs[0], setting))
        return _as_factor(factor, inputs[0])[None]

    def _constraints(self, jobs: list[Job], tensor: torch.Tensor) -> list[Constraint]:
        with torch.autocast(tensor.device.type, enabled=False):
            return [Constraint(job, tensor, self.failure_probability is not None) for job in jobs]

    def _estimated_factor(self, tensor: torch.Tensor, size: int, n_runs: int) -> torch.Tensor:
        every = *self.constraints, *self.sizes.constraints[size]
        with torch.autocast(tensor.device.type, enabled=False):
            largest = torch.stack([each.estimate(tensor, n_runs) for each in every]).amax()
        return 1 / torch.where(largest > 0, largest, 1)

    @torch.no_grad()
    def _certify(self, tensor: torch.Tensor, size: int) -> float:
        """The factor is checked on the scaled tensor, as it is rounded to its dtype."""
        chance = Chance.of(self.failure_probability, self.seed)

        def share(scaled: torch.Tensor) -> float:
            every = *self.constraints, *self.sizes.constraints[size]
            return max(each.bound(scaled, chance) for each in every)

        factor, margin, excess = 1.0, 2 * least_margin(tensor.dtype, chance), share(tensor)
        while excess > 0:
            factor *= max(0.5, 1 - margin) / excess
            if (excess := share(_scaled(tensor, _as_factor(factor, tensor)))) <= 1:
                break
            margin *= 2
        return factor


def _as_factor(factor: float, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_full((), factor, dtype=working(tensor.dtype))


def _scaled(tensor: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
    return (tensor.to(factor.dtype) * factor).to(tensor.dtype)
