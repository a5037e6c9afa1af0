"""Holding a model's layers under their caps at whatever size it is called with."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ..layers import Job, trace
from ..recording import Call
from ._opaque import aside, eagerly
from ._parametrization import SpectralNorm

_MOST_SIZES = 32


def sample_shapes(call: Call) -> tuple[tuple[int, ...], ...]:
    return tuple(
        tuple(leaf.shape[1:]) for leaf in tree_leaves(tuple(call)) if torch.is_tensor(leaf)
    )


def blank(call: Call) -> Call:
    """With zeros for the floats, which belong to none of the caller's transforms or graphs."""

    def like(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point():
            return tensor
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)

    return tree_map_only(torch.Tensor, like, call)


class SizeWatch:
    """A forward pre-hook. At a new size, one more pass shows how each layer then runs."""

    def __init__(self, example: Any, scalings: dict[torch.Tensor, SpectralNorm]) -> None:
        self.scalings = [*scalings.items()]
        self.numbers, self.is_busy = {sample_shapes(Call.of(example)): 0}, False

    def __call__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.is_busy:
            return
        if (shapes := sample_shapes(call := Call(args, kwargs))) not in self.numbers:
            eagerly(self._add)(model, call, shapes)
        for _, scaling in self.scalings:
            scaling.sizes.present = self.numbers[shapes]

    def _add(self, model: nn.Module, call: Call, shapes: Any) -> None:
        number = max(self.numbers.values()) + 1

        def add() -> None:
            uses = trace(model, blank(call), fold_batchnorm=False).uses
            for tensor, scaling in self.scalings:
                scaling.add_size(number, _resized(scaling, uses), tensor)

        self.is_busy = True
        try:
            aside(add)
        finally:
            self.is_busy = False
        self.numbers[shapes] = number
        if len(self.numbers) > _MOST_SIZES:
            # The first is the example's.
            oldest = self.numbers.pop([*self.numbers][1])
            for _, scaling in self.scalings:
                del scaling.sizes.constraints[oldest]


def _resized(scaling: SpectralNorm, uses: list[Any]) -> list[Job]:
    """A job for each way in which one of its layers now runs, and did not before."""
    known = [constraint.job for constraint in scaling.constraints]
    seen = {(job.use.geometry, job.use.padding_gain) for job in known}
    return [
        Job(replace(old, geometry=new.geometry), max_norm * old.padding_gain / new.padding_gain)
        for old, max_norm in known
        for new in uses
        if (new.name, new.transposed) == (old.name, old.transposed)
        and new.checked_filter().shape[1:] == old.checked_filter().shape[1:]
        and (new.geometry, new.padding_gain) not in seen
    ]
