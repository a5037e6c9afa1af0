"""What a model does that no layer's norm accounts for, module by module."""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from ..recording import Operation, is_parametrization, number, slope, terms
from ._layers import LAYER_TYPES, is_quantized, why_unreadable

# Beside sums and activations, these only join a container's parts.
_GLUE = {"cat", "stack", "mul"}
_REARRANGEMENTS = {"flip", "roll", "pixel_shuffle", "pixel_unshuffle", "channel_shuffle"}


class Omission(NamedTuple):
    """`defeats_cap` says that a user who caps the model would expect this to be capped too."""

    reason: str
    defeats_cap: bool


def omissions(
    names: dict[nn.Module, str],
    layers: set[nn.Module],
    folded: set[nn.Module],
    read: set[torch.Tensor],
    uncounted: list[Operation],
) -> dict[nn.Module, Omission]:
    """`read` has the stored tensors behind the layers' weights."""
    by_module = defaultdict(list)
    for operation in filter(_may_stretch, uncounted):
        by_module[operation.module].append(operation)
    found = {}
    for module, name in names.items():
        own = by_module[module]
        is_container = any(child != "parametrizations" for child, _ in module.named_children())
        if is_container and not isinstance(module, LAYER_TYPES):
            own = [op for op in own if not (op.name in _GLUE or terms(op) or slope(op) is not None)]
        if module in folded:
            if inner := [op for part in module.modules() for op in by_module[part]]:
                found[module] = Omission(f"only its norm is folded, not {_listed(inner)}", True)
        elif module in layers:
            if _has_matrices(module, read):
                found[module] = Omission("some of its weights are in no layer", True)
            elif own:
                found[module] = Omission(_also_runs(own), isinstance(module, LAYER_TYPES))
        elif owns_weights(module, name) or (own and not is_container):
            has_matrices = _has_matrices(module, set()) or is_quantized(module)
            found[module] = Omission(
                why_unreadable(module) or "its weight is in no convolution or matrix product",
                has_matrices or isinstance(module, LAYER_TYPES),
            )
        elif own:
            found[module] = Omission(_also_runs(own), False)
    return found


def owns_weights(module: nn.Module, name: str) -> bool:
    """Whether a module has weights of its own, which torch may keep in `parametrizations`."""
    if is_parametrization(name):
        return False
    has_parameters = next(module.parameters(recurse=False), None) is not None
    if has_parameters or is_parametrized(module) or isinstance(module, LAYER_TYPES):
        return True
    # A compiled wrapper shows the attributes of its module.
    has_weight = getattr(module, "weight", None) is not None and not hasattr(module, "_orig_mod")
    return has_weight or is_quantized(module)


def _has_matrices(module: nn.Module, read: set[torch.Tensor]) -> bool:
    """Whether it has unread weights, other than the value per channel of a norm or a bias."""
    return any(
        sum(n > 1 for n in parameter.shape) > 1 and parameter not in read
        for name, parameter in module.named_parameters()
        if "." not in name or name.startswith("parametrizations.")
    )


def _may_stretch(operation: Operation) -> bool:
    if operation.name in _REARRANGEMENTS:
        return False
    found = terms(operation) or []
    factor = found[0][1] if len(found) == 1 else slope(operation)
    return factor is None or not number(factor).abs().max() <= 1


def _also_runs(operations: list[Operation]) -> str:
    return f"it also runs {_listed(operations)}, which no row counts"


def _listed(operations: list[Operation]) -> str:
    return " and ".join(dict.fromkeys(operation.name for operation in operations))
