"""Reading torch layers without changing them."""

import copy
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.nn.utils.parametrize import is_parametrized
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from ..operators import LayerSettings
from ..recording import evaluating

LAYER_TYPES = (
    nn.Linear,
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
)
_WEIGHT_HOOKS = (BasePruningMethod, SpectralNorm, WeightNorm)


def why_unreadable(layer: Any) -> str | None:
    """Why the weight and the settings do not say what a module computes, if they do not."""
    if isinstance(layer, torch.jit.ScriptModule):
        return "it is TorchScript"
    base = next((kind for kind in LAYER_TYPES if isinstance(layer, kind)), None)
    if base is None:
        return "not a convolution or a Linear layer"
    for method in ("forward", "_conv_forward"):
        if getattr(getattr(layer, method, None), "__func__", None) is not getattr(
            base, method, None
        ):
            return f"it replaces the {method} method of {base.__name__}"
    if any(map(is_lazy, layer.parameters())):
        return "it is lazy, and has not run yet"
    is_known = has_plain_weight(layer) or has_computed_weight(layer)
    if not is_known and (layer._forward_pre_hooks or getattr(layer, "weight", None) is None):
        return "a hook or another module computes its weight"
    if has_plain_weight(layer) and layer.weight.layout != torch.strided:
        return "its weight is a sparse tensor"
    return None


def settings_of(layer: Any) -> LayerSettings:
    if isinstance(layer, nn.Linear):
        return LayerSettings(is_linear=True)
    n_axes = len(layer.kernel_size)

    def broadcast(value: Any) -> tuple[Any, ...]:
        """Settings that were assigned later may be numbers or lists, which torch broadcasts."""
        values = tuple(value) if isinstance(value, tuple | list) else (value,)
        return values * n_axes if len(values) == 1 else values

    padding = layer.padding if isinstance(layer.padding, str) else broadcast(layer.padding)
    if layer.padding_mode != "zeros" and not layer.transposed:
        # These modes use the widths that the layer was built with, whatever `padding` says now.
        widths = layer._reversed_padding_repeated_twice
        before, after = tuple(widths[-2::-2]), tuple(widths[::-2])
        padding = before if before == after else tuple(zip(before, after, strict=True))
    return LayerSettings(
        broadcast(layer.stride),
        padding,
        layer.padding_mode,
        broadcast(layer.dilation),
        layer.groups,
        layer.transposed,
        broadcast(layer.output_padding),
    )


def filter_of(layer: Any) -> torch.Tensor:
    """The weight that the layer runs with. That of a Linear layer is a filter of one tap."""
    with evaluating(layer):
        for hook in _weight_hooks(layer):
            hook(layer, ())
        weight = layer.weight
    return weight[..., None] if isinstance(layer, nn.Linear) else weight


def has_computed_weight(layer: nn.Module) -> bool:
    """Whether `filter_of` computes the weight afresh. A parametrization makes it a property."""
    return isinstance(getattr(type(layer), "weight", None), property) or bool(_weight_hooks(layer))


def is_quantized(module: nn.Module) -> bool:
    """Such a module keeps its weights in packed form, and has a method that unpacks them."""
    return any(callable(getattr(type(module), name, None)) for name in ("weight", "get_weight"))


def _weight_hooks(layer: nn.Module) -> list[Any]:
    """The hooks in which the older weight_norm, spectral_norm and pruning renew the weight."""
    if has_plain_weight(layer) or is_parametrized(layer, "weight"):
        return []
    hooks = layer._forward_pre_hooks.values()
    return [hook for hook in hooks if isinstance(hook, _WEIGHT_HOOKS)]


def check_weights(weights: torch.Tensor, name: str) -> None:
    if weights.is_meta or not weights.is_floating_point() or not weights.numel():
        raise ValueError(
            f"{name} must hold real floating-point values; got {weights.dtype} of shape "
            f"{tuple(weights.shape)} on device '{weights.device}'."
        )
    if not weights.isfinite().all():
        raise ValueError(f"{name} contains NaN or infinity, and so has no norm.")


def has_plain_weight(layer: nn.Module) -> bool:
    return any(table.get("weight") is not None for table in (layer._parameters, layer._buffers))


def parametrized_error(name: str, way_out: str = "") -> ValueError:
    return ValueError(
        f"The weight of {name} is parametrized: it is computed from other tensors, so writing "
        "to it would have no effect. Undo that first, with remove_parametrizations, "
        f"remove_weight_norm, remove_spectral_norm or prune.remove{way_out}."
    )


def with_weight(layer: Any, weight: torch.Tensor) -> nn.Module:
    twin = copy.deepcopy(layer)
    with torch.no_grad():
        twin.weight.copy_(weight.view_as(twin.weight))
    return twin
