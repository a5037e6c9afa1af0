"""One use of a layer under a cap: its norm as training estimates it, and as it is certified."""

import torch
from torch import nn

from ..layers import Job, per_weight
from ..operators import (
    HEADROOM,
    LOOSE_FACTOR,
    Chance,
    Circulant,
    border_depth,
    certify,
    choose_majorant,
    upper_bounds,
    where_float64_runs,
)
from ..recording import batch_norm_gains
from ._estimates import ByFrequency, ByImage, Estimate
from ._opaque import working

_WARM_UP_RUNS = 4


class Constraint(nn.Module):
    """The scaled tensor is the layer's weight, or that of a folded batch norm.

    Training follows what the certificate measures, so that the model does not change on entering
    evaluation mode.
    """

    def __init__(self, job: Job, tensor: torch.Tensor, is_probabilistic: bool) -> None:
        super().__init__()
        # A tuple keeps the modules in the job from becoming children of this one.
        self.job = job
        self.is_scaled = bool((job.use.fold.own_gains != 1).any())
        with torch.no_grad():
            filter_ = self.filter(tensor, working(tensor.dtype))
        geometry = job.use.geometry
        majorant = choose_majorant(banks := geometry.split(filter_[None]), geometry)
        is_tight = is_probabilistic or border_depth(banks, geometry, majorant)
        has_borders = bool(is_tight and majorant.factor > LOOSE_FACTOR)
        self.slack = 1.0 if has_borders else majorant.factor
        self.iteration: Estimate
        if isinstance(majorant.operator, Circulant):
            self.iteration = ByFrequency(filter_, geometry, majorant.operator)
        else:
            self.iteration = ByImage(filter_, geometry)
        self.borders = ByImage(filter_, geometry.at_some_size()) if has_borders else None
        with torch.no_grad():
            self.estimate(tensor, _WARM_UP_RUNS)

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
            gains = batch_norm_gains(variances, use.batch_norm.eps, tensor)
        if self.is_scaled:
            own_gains = use.fold.own_gains.to(dtype).to(tensor.device)
            gains = own_gains if gains is None else gains * own_gains
        if gains is None:
            return filter_
        return filter_ * per_weight(gains, filter_, use.geometry.groups, use.transposed)

    def estimate(self, tensor: torch.Tensor, n_runs: int) -> torch.Tensor:
        """The norm as a share of its cap."""
        norm = self.iteration(filter_ := self.filter(tensor, working(tensor.dtype)), n_runs)
        norm = norm.maximum(self.borders(filter_, n_runs)) if self.borders else norm
        return norm * (self.slack / self.job.max_norm)

    def bound(self, tensor: torch.Tensor, chance: Chance | None) -> float:
        """A bound on the norm, as a share of its cap."""
        geometry = self.job.use.geometry
        filter_ = self.filter(where_float64_runs(tensor), torch.float64)
        if not filter_.isfinite().all():
            raise ValueError(f"Layer {self.job.use.name!r} has NaN or infinity, and so no norm.")
        if self.slack <= LOOSE_FACTOR:
            return (
                float(upper_bounds(filter_, geometry, chance, HEADROOM).max()) / self.job.max_norm
            )
        banks = geometry.split(filter_[None])
        upper, circulant = certify(banks, geometry, choose_majorant(banks, geometry))
        return float(upper.maximum(self.slack * circulant).max()) / self.job.max_norm
