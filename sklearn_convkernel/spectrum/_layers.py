"""Reading torch layers without changing them."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.nn.utils.parametrize import is_parametrized

from ._settings import Settings

LAYER_TYPES = (
    nn.Linear,
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
)


def why_unreadable(layer: nn.Module) -> str | None:
    """Why the weight and the settings do not say what a module computes, if they do not."""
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
    return None


def settings_of(layer: Any) -> Settings:
    if isinstance(layer, nn.Linear):
        return Settings(is_linear=True)
    return Settings(
        layer.stride,
        layer.padding,
        layer.padding_mode,
        layer.dilation,
        layer.groups,
        layer.transposed,
        layer.output_padding,
    )


def filter_of(layer: Any) -> torch.Tensor:
    """The weight that the layer runs with. That of a Linear layer is a filter of one tap."""
    with evaluating(layer):
        if not (has_plain_weight(layer) or is_parametrized(layer, "weight")):
            # The older weight_norm, spectral_norm and pruning renew the weight in such a hook.
            for hook in layer._forward_pre_hooks.values():
                if type(hook).__module__.startswith("torch.nn.utils"):
                    hook(layer, ())
        weight = layer.weight
    return weight[..., None] if isinstance(layer, nn.Linear) else weight


def check_weights(weights: torch.Tensor, name: str) -> None:
    if weights.is_meta or not weights.is_floating_point() or not weights.numel():
        raise ValueError(
            f"{name} must hold real floating-point values; got {weights.dtype} of shape "
            f"{tuple(weights.shape)} on device '{weights.device}'."
        )
    if not weights.isfinite().all():
        raise ValueError(f"{name} contains NaN or infinity, and so has no norm.")


def has_plain_weight(layer: nn.Module) -> bool:
    return "weight" in dict(layer.named_parameters(recurse=False))


def require_plain_weight(layer: nn.Module, name: str, way_out: str = "") -> None:
    if not has_plain_weight(layer):
        raise ValueError(
            f"The weight of {name} is parametrized: it is computed from other tensors, so writing "
            "to it would have no effect. Undo that first, with remove_parametrizations, "
            f"remove_weight_norm, remove_spectral_norm or prune.remove{way_out}."
        )


def with_weight(layer: Any, weight: torch.Tensor) -> nn.Module:
    twin = copy.deepcopy(layer)
    with torch.no_grad():
        twin.weight.copy_(weight.view_as(twin.weight))
    return twin


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put a model in evaluation mode, and give each module its attributes back afterwards."""
    attributes = [(vars(module), vars(module).copy()) for module in model.modules()]
    try:
        for module in model.modules():
            module.training = False
        yield
    finally:
        for now, before in attributes:
            now.clear()
            now.update(before)
