"""The one place where users' layers and weights become a stack of filters."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from .._runtime.device import to_numpy, to_tensor
from .._runtime.memory import HOST
from .._sklearn.inputs import from_containers
from ..layers import check_weights, filter_of, settings_of, why_unreadable
from ..operators import LayerSettings, per_axis

# check_estimator feeds rows up to this wide.
_WIDEST_BARE_ROW = 10


@dataclass(frozen=True)
class Filters:
    """A stack of shape (n, c_out, c_in, ...), in the dtype and on the device that it came in."""

    stack: torch.Tensor
    settings: LayerSettings
    layers: list[nn.Module] = field(default_factory=list)
    given_shape: tuple[int, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.stack.shape[1:])

    @property
    def result_dtype(self) -> np.dtype:
        return np.dtype(np.float64 if self.stack.dtype == torch.float64 else np.float32)


def holds_layers(X: Any) -> bool:
    return isinstance(X, nn.Module) or (
        isinstance(X, list | tuple) and any(isinstance(item, nn.Module) for item in X)
    )


def are_unlike(X: Any) -> bool:
    """Whether X is a list of layers that differ in more than their weights."""
    if not (holds_layers(X) and isinstance(X, list | tuple)) or any(map(why_unreadable, X)):
        return False
    weights = map(filter_of, X)
    return len({(settings_of(at), w.shape, w.dtype) for at, w in zip(X, weights, strict=True)}) > 1


def read_layers(X: Any) -> Filters:
    """A layer, or a list of layers that differ only in their weights."""
    layers = [X] if isinstance(X, nn.Module) else list(X)
    for layer in layers:
        if reason := why_unreadable(layer):
            raise TypeError(
                f"Cannot read a {type(layer).__name__}: {reason}. Pass weights with their stride "
                "and padding, or give a whole model to analyze_model or project_model."
            )
    weights = [filter_of(layer) for layer in layers]
    for weight in weights:
        check_weights(weight, "The layer's weight")
    if are_unlike(layers):
        raise ValueError(
            "The layers in a list must have one shape, dtype and geometry. Pass them one at a "
            "time, or give the model to analyze_model or project_model."
        )
    return Filters(torch.stack(weights), settings_of(layers[0]), layers)


def as_weights(X: Any) -> torch.Tensor:
    """Weights as a tensor. Half precision stays as it is, and integers become float64."""
    if isinstance(X, list | tuple) and X and all(isinstance(item, torch.Tensor) for item in X):
        X = torch.stack(list(X)) if len({item.shape for item in X}) == 1 else X
    if not isinstance(X, torch.Tensor):
        array = np.asarray(from_containers(X))
        is_kept = array.dtype.kind == "c" or (array.dtype.kind == "f" and array.itemsize <= 8)
        X = to_tensor(array, HOST, array.dtype.newbyteorder("=") if is_kept else np.float64)
    weights = X if X.is_floating_point() or X.is_complex() else X.double()
    check_weights(weights, "The filter")
    return weights


def stack_weights(
    weights: torch.Tensor, filter_shape: Any, input_size: Any, from_torch: bool
) -> torch.Tensor:
    """View one filter bank, a stack of them or flat rows as (n, c_out, c_in, ...)."""
    shape = tuple(weights.shape)
    if filter_shape is not None:
        if not (np.ndim(filter_shape) == 1 and 3 <= len(filter_shape) <= 5):
            raise ValueError(
                "filter_shape must be (c_out, c_in) and one to three filter sides; "
                f"got {filter_shape!r}."
            )
        wanted = per_axis("filter_shape", filter_shape, len(filter_shape))
        if wanted not in (shape, shape[1:]) and shape[1:] != (math.prod(wanted),):
            raise ValueError(
                f"Weights of shape {shape} are neither a filter of shape {wanted}, nor a stack of "
                "them, nor a flat row for each."
            )
        return weights.reshape(-1, *wanted)
    if len(shape) == 2:
        looks_like_a_kernel = shape[0] == shape[1] > 1 or shape[1] == 9
        if from_torch or shape[1] > _WIDEST_BARE_ROW or looks_like_a_kernel:
            raise ValueError(
                f"A matrix of shape {shape} does not say what filters it holds. For a flat row per "
                "filter, set filter_shape. For one 2-D kernel K, pass K[None, None]. For a Linear "
                "weight W, pass the layer, or W[:, :, None, None]."
            )
        return weights[:, None, :, None, None]
    n_axes = len(input_size) if np.ndim(input_size) else 2 if len(shape) == 4 else None
    if n_axes is None and len(shape) in (3, 5):
        raise ValueError(
            f"Weights of shape {shape} could be a {len(shape) - 2}-D filter or a stack. Set "
            "filter_shape, or give input_size as a tuple with one side per spatial axis."
        )
    n_axes = 3 if n_axes is None else n_axes
    if not (1 <= n_axes <= 3 and len(shape) - n_axes in (2, 3)):
        raise ValueError(
            f"Weights of shape {shape} do not fit input_size={input_size!r}. A filter is "
            "(c_out, c_in) and one to three sides, and a stack has one more leading axis."
        )
    return weights.reshape(-1, *shape[-n_axes - 2 :])


def to_array(tensor: torch.Tensor) -> np.ndarray:
    """NumPy has no bfloat16. float32 holds its values exactly, so casting back changes nothing."""
    return to_numpy(tensor if tensor.dtype in (torch.float16, torch.float64) else tensor.float())
