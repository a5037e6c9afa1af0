"""The parametrization that scales a tensor, so that the layers it belongs to have given norms."""

from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn

from ..layers import Job, per_weight
from ..operators import (
    HEADROOM,
    LOOSE_FACTOR,
    Chance,
    Geometry,
    border_depth,
    certify,
    choose_majorant,
    least_margin,
    upper_bounds,
    where_float64_runs,
)
from ..recording import batch_norm_gains
from ._power_iteration import PowerIteration

_WARM_UP_STEPS = 30


class Constraint(nn.Module):
    """One use of a layer. The scaled tensor is its weight, or that of a folded batch norm."""

    def __init__(self, job: Job, tensor: torch.Tensor, is_probabilistic: bool) -> None:
        super().__init__()
        # A tuple keeps the modules in the job from becoming children of this one.
        self.job = job
        self.is_scaled = bool((job.use.fold.own_gains != 1).any())
        with torch.no_grad():
            filter_ = self.filter(tensor, _working(tensor.dtype))
        geometry, self.slack = job.use.geometry, 1.0
        banks = geometry.split(filter_[None])
        majorant = choose_majorant(banks, geometry)
        is_tight = is_probabilistic or border_depth(banks, geometry, majorant)
        if majorant.factor > LOOSE_FACTOR and not is_tight:
            # The certificate allows for the worst that copied pixels can do. So must training, or
            # the model would change on entering evaluation mode.
            geometry, self.slack = _zero_padded(geometry), majorant.factor
        self.iteration = PowerIteration(filter_, geometry.at_some_size())
        with torch.no_grad(), torch.autocast(filter_.device.type, enabled=False):
            self.iteration(filter_, _WARM_UP_STEPS)

    def inputs(self) -> list[torch.Tensor]:
        """What the norm depends on, beside the scaled tensor."""
        use = self.job.use
        return [] if use.batch_norm is None else [use.slot.tensor, use.batch_norm.running_var]

    def filter(self, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        use = self.job.use
        if use.batch_norm is None:
            filter_, gains = use.slot.filter_in(tensor).to(dtype), None
        else:
            weight, variances = (part.to(tensor.device).to(dtype) for part in self.inputs())
            filter_ = use.slot.filter_in(weight)
            if torch.compiler.is_compiling():
                variances = _opaque_copy(variances)
            gains = batch_norm_gains(variances, use.batch_norm.eps, tensor)
            if use.batch_norm.training:
                filter_ = filter_ * self._invariance(filter_)
        if self.is_scaled:
            own_gains = use.fold.own_gains.to(dtype).to(tensor.device)
            gains = own_gains if gains is None else gains * own_gains
        if gains is None:
            return filter_
        return filter_ * per_weight(gains, filter_, use.geometry.groups, use.transposed)

    def estimate(self, tensor: torch.Tensor, n_steps: int) -> torch.Tensor:
        """The norm as a share of its cap."""
        norm = self.iteration(self.filter(tensor, _working(tensor.dtype)), n_steps)
        return norm * (self.slack / self.job.max_norm)

    def bound(self, tensor: torch.Tensor, chance: Chance | None) -> float:
        """A bound on the norm, as a share of its cap."""
        geometry = self.job.use.geometry
        filter_ = self.filter(where_float64_runs(tensor), torch.float64)
        if not filter_.isfinite().all():
            raise ValueError(f"Layer {self.job.use.name!r} has NaN or infinity, and so no norm.")
        if self.slack == 1:
            return (
                float(upper_bounds(filter_, geometry, chance, HEADROOM).max()) / self.job.max_norm
            )
        banks = geometry.split(filter_[None])
        upper, circulant = certify(banks, geometry, choose_majorant(banks, geometry))
        return float(upper.maximum(self.slack * circulant).max()) / self.job.max_norm

    def _invariance(self, filter_: torch.Tensor) -> torch.Tensor:
        """Ones, with the gradient of a channel's deviation as it follows the size of its weights.

        Without it, training would shrink the weights to gain what the batch norm then takes back.
        """
        use = self.job.use
        if use.transposed:
            by_group = filter_.unflatten(0, (use.geometry.groups, -1)).transpose(1, 2)
            squares = by_group.flatten(0, 1).flatten(1).square().sum(dim=1)
        else:
            squares = filter_.flatten(1).square().sum(dim=1)
        lengths = squares.clamp(min=torch.finfo(squares.dtype).tiny).sqrt()
        return per_weight(lengths.detach() / lengths, filter_, use.geometry.groups, use.transposed)


@dataclass
class _Certified:
    """The last certified factor, and the tensors that it is for."""

    factor: float = 1.0
    tensors: list[torch.Tensor] = field(default_factory=list)


class SpectralNorm(nn.Module):
    """Scales a tensor until the largest of its layers' norms, each over its cap, is 1."""

    def __init__(
        self,
        jobs: list[Job],
        tensor: torch.Tensor,
        n_steps: int,
        failure_probability: float | None,
        seed: int,
    ) -> None:
        super().__init__()
        self.n_steps, self.failure_probability, self.seed = n_steps, failure_probability, seed
        self.constraints: Any = nn.ModuleList(
            Constraint(job, tensor, failure_probability is not None) for job in jobs
        )
        self.certified = _Certified()
        self._register()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._register()

    def forward(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.training:
            return _scaled(tensor, self._estimated_factor(tensor, self.n_steps))
        inputs = [tensor, *(part for each in self.constraints for part in each.inputs())]
        detached = [part.detach() for part in inputs]
        if torch.compiler.is_compiling():
            factor = _certified_factor(detached, self.key)
        else:
            factor = self.certified_factor(detached)
        if torch.is_grad_enabled() and any(part.requires_grad for part in inputs):
            # The value is the certificate's, and the gradient the estimate's.
            estimated = self._estimated_factor(tensor, n_steps=0)
            factor = factor * (estimated / estimated.detach())
        return _scaled(tensor, factor)

    def certified_factor(self, inputs: list[torch.Tensor]) -> torch.Tensor:
        """Compares values, since no version counter sees a write through `.data`."""
        tensor, known = inputs[0], self.certified
        if not (known.tensors and all(map(_is_unchanged, inputs, known.tensors))):
            with torch.no_grad(), torch.autocast(tensor.device.type, enabled=False):
                known.factor = self._certify(tensor)
            known.tensors = [part.clone() for part in inputs]
        return _as_factor(known.factor, tensor)

    def _estimated_factor(self, tensor: torch.Tensor, n_steps: int) -> torch.Tensor:
        with torch.autocast(tensor.device.type, enabled=False):
            shares = torch.stack([each.estimate(tensor, n_steps) for each in self.constraints])
        largest = shares.amax()
        return 1 / torch.where(largest > 0, largest, 1)

    def _certify(self, tensor: torch.Tensor) -> float:
        """The factor is checked on the scaled tensor, as it is rounded to its dtype."""
        chance = Chance.of(self.failure_probability, self.seed)

        def share(scaled: torch.Tensor) -> float:
            return max(each.bound(scaled, chance) for each in self.constraints)

        factor, margin, excess = 1.0, 2 * least_margin(tensor.dtype, chance), share(tensor)
        while excess > 0:
            factor *= max(0.5, 1 - margin) / excess
            if (excess := share(_scaled(tensor, _as_factor(factor, tensor)))) <= 1:
                break
            margin *= 2
        return factor

    def _register(self) -> None:
        self.key = id(self)
        _BY_KEY[self.key] = self


# An operator takes no Python object, so compiled code finds its parametrization by a number.
_BY_KEY: WeakValueDictionary[int, SpectralNorm] = WeakValueDictionary()


@torch.library.custom_op("sklearn_convkernel::certified_factor", mutates_args=())
def _certified_factor(inputs: list[torch.Tensor], key: int) -> torch.Tensor:
    return _BY_KEY[key].certified_factor(inputs)


@_certified_factor.register_fake
def _(inputs: list[torch.Tensor], key: int) -> torch.Tensor:
    return inputs[0].new_empty((), dtype=_working(inputs[0].dtype))


@torch.library.custom_op("sklearn_convkernel::opaque_copy", mutates_args=())
def _opaque_copy(tensor: torch.Tensor) -> torch.Tensor:
    """A compiled backward pass would otherwise read statistics that have since been updated."""
    return tensor.clone()


_opaque_copy.register_fake(torch.empty_like)


def _working(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _as_factor(factor: float, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_full((), factor, dtype=_working(tensor.dtype))


def _scaled(tensor: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
    return (tensor.to(factor.dtype) * factor).to(tensor.dtype)


def _is_unchanged(tensor: torch.Tensor, known: torch.Tensor) -> bool:
    return (
        tensor.device == known.device and tensor.dtype == known.dtype and torch.equal(tensor, known)
    )


def _zero_padded(geometry: Geometry) -> Geometry:
    axes = (replace(axis, mode="zeros", listed=()) for axis in geometry.axes)
    return replace(geometry, axes=tuple(axes))
