"""Telling the layers that have never been trained, and giving them weights that can be.

torch's default biases outweigh a signal that no layer may amplify, and its ReLUs then die.
"""

import math
from typing import Any

import torch

from ..layers import LAYER_TYPES, Use
from ..recording import Graph, number, terms

# The random part of a new weight, beside an identity.
_NOISE = 0.15
# A skip to the output passes noise as well as signal, and a branch that starts level with it only
# learns to vanish.
_LAST_BRANCH_GAIN = 10
# Adam moves each weight by its rate, which would swamp a larger filter of norm 1.
_MOST_WEIGHTS_AT_NORM_1 = 9216


def is_fresh(use: Use) -> bool:
    """Training takes some weight past the limits of torch's uniform draw within a few steps."""
    if not isinstance(use.module, LAYER_TYPES) or not use.slot.tensor.requires_grad:
        return False
    weight, norm = use.slot.tensor.detach(), use.batch_norm
    # A filter that was written down, such as a blur, repeats its values.
    if len((some := weight.flatten()[:16]).unique()) < 0.75 * len(some):
        return False
    if getattr(norm, "num_batches_tracked", None) is not None:
        own = norm.running_mean, norm.bias, norm.weight * (norm.weight - 1)
        return not norm.num_batches_tracked and not any(at is not None and at.any() for at in own)
    sizes = weight.abs().double() * math.sqrt(weight[0].numel())
    is_inside = sizes.max() <= 1 + 2 * torch.finfo(weight.dtype).eps
    return bool(is_inside and abs(sizes.mean() - 0.5) < 1.5 / math.sqrt(sizes.numel()))


@torch.no_grad()
def clear_bias(use: Use) -> None:
    """Unless it is the user's own: larger than torch draws it, or the same in all channels."""
    bias: Any = getattr(use.module, "bias", None)
    if not isinstance(bias, torch.nn.Parameter):
        return
    limit = (1 + 2 * torch.finfo(bias.dtype).eps) / math.sqrt(use.slot.tensor[0].numel())
    if bias.abs().max() <= limit and len(bias.unique()) >= min(2, len(bias)):
        bias.zero_()


def branch_gains(graph: Graph) -> dict[torch.nn.Module, float]:
    """For modules whose outputs are summed: where they start, so that the terms do not cancel."""
    gains, outputs = {}, {value.node for value in graph.outputs}
    for operation in graph.operations:
        if len(summed := terms(operation) or []) > 1:
            size = _LAST_BRANCH_GAIN if operation.results[0] in outputs else 1
            for value, factor in (term for term in summed if term[0].node.operation):
                source: Any = value.node.operation
                gains[source.module] = math.copysign(size, float(number(factor).sum()))
    return gains


@torch.no_grad()
def pass_the_signal(use: Use, sign: float) -> None:
    """Near an identity, or a pooling under a stride. A random filter and a ReLU lose most of it."""
    filter_, geometry = use.slot.filter_in(use.slot.tensor), use.geometry
    banks = filter_.unflatten(0, (geometry.groups, -1))
    rank = min(banks.shape[1:3])
    filter_ *= _NOISE * math.sqrt(geometry.groups * rank) / (filter_.norm() or 1)
    starts = (max(0, axis.taps - axis.stride) // 2 for axis in geometry.axes)
    patch = [slice(at, at + axis.stride) for at, axis in zip(starts, geometry.axes, strict=True)]
    diagonal = banks[:, :, :, *patch].diagonal(dim1=1, dim2=2)
    diagonal += math.copysign(diagonal[0, ..., 0].numel() ** -0.5, sign)
    filter_ *= math.sqrt(max(1, filter_.numel() / _MOST_WEIGHTS_AT_NORM_1))
