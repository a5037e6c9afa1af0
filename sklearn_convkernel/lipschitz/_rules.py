"""Choosing the rule of each recorded operation, or saying why it has none."""

import math

import torch

from ..layers import PRODUCTS, check_weights, read_product
from ..operators import Chance
from ..recording import (
    AVERAGES,
    BATCH_NORMS,
    COPIES,
    NEAREST,
    Node,
    Operation,
    Value,
    has_unordered_writes,
    number,
    slope,
    terms,
)
from ._linear_rules import (
    Average,
    Bicubic,
    Centring,
    Layer,
    Rule,
    Sum,
    has_true_transpose,
    nearest_rule,
)
from ._nonlinear_rules import Activation, Extreme, MaxPool, Slicewise

_MAX_POOLS = {
    *("max_pool2d_with_indices", "max_pool3d_with_indices"),
    *("adaptive_max_pool2d", "adaptive_max_pool3d"),
}
_INTERPOLATIONS = {
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
    *("upsample_bilinear2d_aa", "upsample_bicubic2d_aa"),
}
_EXTREMES = {"max", "min", "maximum", "minimum", "amax", "amin", "aminmax"}
_UNIT_SLICEWISE = {"sort", "topk", "kthvalue", "median", "logsumexp"}
_NORMALISATIONS = {"native_layer_norm", "native_group_norm", *BATCH_NORMS}


def rule_for(node: Node, device: torch.device, chance: Chance | None) -> Rule:
    operation = node.operation
    assert operation
    if operation.is_random and not operation.varying:
        raise unbounded(operation, "it draws random numbers, even in evaluation mode")
    for value in (node.whole, *operation.varying):
        check_readable(value, operation)
    if node.base and (node.base.dtype, node.base.size) != (node.dtype, node.size):
        raise unbounded(operation, "it writes to memory that had another dtype or size")
    if has_unordered_writes(node):
        raise unbounded(operation, "it writes over values that it also reads. Clone them first")
    rule = None
    if node.result == 0 or not operation.varying or operation.name == "aminmax":
        rule = _linear_rule(node, operation, device, chance) or _nonlinear_rule(node, operation)
    if rule is None:
        raise unbounded(operation, _why_no_rule(operation))
    return rule


def unbounded(operation: Operation, reason: str) -> ValueError:
    return ValueError(f"No Lipschitz bound for {operation}: {reason}.")


def check_readable(value: Value, operation: Operation) -> None:
    """Rounding to a float of 16 bits or more is not counted as a jump."""
    if not value.dtype.is_floating_point or value.dtype.itemsize < 2:
        raise unbounded(operation, f"it works on {value.dtype}, and only real floats have a bound")
    if value.dtype != value.node.dtype or value.layout.end > value.node.size:
        raise unbounded(operation, "it takes memory as another dtype, size or layout")


def _linear_rule(
    node: Node, operation: Operation, device: torch.device, chance: Chance | None
) -> Rule | None:
    if not operation.varying:
        # It wrote constants over a part of the memory.
        return Sum([], node.layout.shape, [])
    if found := terms(operation):
        total = Sum([(v, _finite(factor, operation)) for v, factor in found], node.layout.shape)
        return _centring(total) or total
    if operation.name in NEAREST:
        return nearest_rule(operation)
    if operation.name.lstrip("_") in _INTERPOLATIONS and not has_true_transpose(operation):
        raise unbounded(
            operation,
            "torch's forward and backward passes disagree at these settings. Give `size` in place "
            "of `scale_factor`, or another size",
        )
    if operation.name in COPIES | AVERAGES:
        return Average(operation)
    if operation.name in ("upsample_bicubic2d", "_upsample_bicubic2d_aa"):
        return Bicubic(operation)
    product = read_product(operation)
    if product and len(operation.varying) == 1 and product.operand.varies:
        check_weights(product.filter, f"The weight of {operation}")
        return Layer(product, device, chance)
    return None


def _centring(total: Sum) -> Centring | None:
    if [factor.tolist() for _, factor in total.terms] != [1, -1]:
        return None
    (x, _), (means, _) = total.terms
    operation = means.node.operation if means.layout == means.node.layout else None
    if not (operation and operation.name == "mean" and operation.arguments["self"] == x):
        return None
    axes = _axes(x, operation.arguments.get("dim"))
    is_aligned = operation.arguments.get("keepdim") or not means.shape
    return Centring(total, axes) if is_aligned and axes else None


def _nonlinear_rule(node: Node, operation: Operation) -> Rule | None:
    name, arguments, operand = operation.name, operation.arguments, operation.varying[0]
    if (slopes := slope(operation)) is not None:
        return Activation(operand, _finite(slopes, operation))
    if name in _MAX_POOLS:
        return MaxPool(operation)
    if name in _NORMALISATIONS:
        return _normalisation(operation)
    axes = _axes(operand, arguments.get("dim"))
    if name in _EXTREMES:
        is_maximum = node.result == 1 if name == "aminmax" else "max" in name
        over_slices = None if "other" in arguments else Slicewise(operand, axes)
        return Extreme(operation.varying, is_maximum, over_slices)
    if name in _UNIT_SLICEWISE and arguments.get("sorted", True):
        return Slicewise(operand, axes)
    if name == "linalg_vector_norm" and arguments["ord"] >= 1:
        exponent = max(0, 1 / arguments["ord"] - 1 / 2)
        return Slicewise(operand, axes, math.prod(operand.shape[a] for a in axes) ** exponent)
    if name == "_softmax":
        return Slicewise(operand, axes, 0.5)
    if name == "_log_softmax":
        return Slicewise(operand, axes, math.sqrt(math.prod(operand.shape[a] for a in axes)))
    return None


def _normalisation(operation: Operation) -> Rule | None:
    """Dividing by a tensor's own deviation has slope 1 / sqrt(eps) where that deviation is 0."""
    arguments = operation.arguments
    if not operation.varies_only_in("input"):
        return None
    images, eps = arguments["input"], arguments.get("eps", arguments.get("epsilon"))
    gains = number(arguments["weight"] or 1) / number(eps).sqrt()
    if operation.name != "native_layer_norm":
        gains = gains.view(-1, *[1] * (len(images.shape) - 2))
    return Slicewise(images, _axes(images, None), _finite(gains, operation))


def _axes(operand: Value, dim: int | list[int] | None) -> tuple[int, ...]:
    n_axes = len(operand.shape)
    chosen = [dim] if isinstance(dim, int) else dim or range(n_axes)
    return tuple(sorted(axis % n_axes for axis in chosen)) if n_axes else ()


def _finite(factor: torch.Tensor | float, operation: Operation) -> torch.Tensor:
    if not (factors := number(factor)).isfinite().all():
        raise unbounded(operation, "its slope is infinite or NaN")
    return factors


def _why_no_rule(operation: Operation) -> str:
    if "attention" in operation.name:
        return "attention has no finite one. Bound the parts of the model round it"
    if (product := read_product(operation)) and product.operand.varies:
        return "its bias depends on the input. Add that in an operation of its own"
    if operation.name in ("mul", "div", *PRODUCTS) and len(operation.varying) > 1:
        return (
            "two of its operands depend on the input, as in a gate or in attention, so its slope "
            "has no limit. If it is an activation written out, use torch's own, such as nn.SiLU"
        )
    return (
        "none is known, or none is finite. Replace it, or bound the parts of the model round it. "
        "The manual's page on Lipschitz control lists the operations that have a bound"
    )
