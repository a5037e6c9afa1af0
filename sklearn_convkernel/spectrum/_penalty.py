"""The certificate as a differentiable function."""

from typing import Any

import torch
from torch import nn

from .._runtime.precision import full_precision
from ..operators import LayerSettings, certify, choose_majorant, where_float64_runs
from ._filters import Filters, as_weights, holds_layers, read_layers, stack_weights


def spectral_norm_bound(
    layer: Any,
    input_size: int | tuple[int, ...] | None = None,
    *,
    filter_shape: tuple[int, ...] | None = None,
    **geometry: Any,
) -> torch.Tensor:
    """A certified upper bound on the norm of a layer, which can be differentiated twice.

    To be fast, it does not take reflect or replicate padding's borders on their own. There it can
    be twice the certificate that the other functions give.

    Parameters
    ----------
    layer : torch layer or weights
        As for `ConvSpectrumAnalyzer`. The work runs on the device of the weights.
    input_size : int or tuple of int, default=None
        The sides of the layer's input. None bounds the norm at every size.
    filter_shape : tuple of int, default=None
        For weights whose axes are ambiguous, the shape of one filter bank.
    **geometry
        For weights: `stride`, `padding`, `padding_mode`, `dilation`, `groups`, `transposed` and
        `output_padding`, as for `ConvSpectrumAnalyzer`.

    Returns
    -------
    bound : tensor of shape () or, for a stack, (n_filters,)
        float64 for float64 weights, and otherwise float32, rounded up.

    Examples
    --------
    >>> import torch
    >>> from sklearn_convkernel import spectral_norm_bound
    >>> conv = torch.nn.Conv2d(3, 8, 3, padding=1)
    >>> penalty = torch.relu(spectral_norm_bound(conv, input_size=32) - 0.5)
    >>> penalty.backward()
    >>> conv.weight.grad.shape
    torch.Size([8, 3, 3, 3])
    """
    # The work depends on the weights' values and runs partly in NumPy, so it cannot be compiled.
    bound = torch.compiler.disable(_bound) if torch.compiler.is_compiling() else _bound
    return bound(layer, input_size, filter_shape, geometry)


def _bound(
    layer: Any, input_size: Any, filter_shape: Any, geometry: dict[str, Any]
) -> torch.Tensor:
    if holds_layers(layer):
        if geometry:
            raise TypeError(f"A layer brings its own geometry: leave out {', '.join(geometry)}.")
        filters, is_single = read_layers(layer), isinstance(layer, nn.Module)
    else:
        weights = as_weights(layer)
        # No bare matrix is taken for rows of 1x1 filters here: it is far likelier a Linear weight.
        stack = stack_weights(weights, filter_shape, input_size, from_torch=True)
        filters, is_single = (
            Filters(stack, LayerSettings(**geometry)),
            weights.shape == stack.shape[1:],
        )
    resolved = filters.settings.geometry(filters.shape, input_size)
    banks = resolved.split(where_float64_runs(filters.stack).double())
    with full_precision(banks.device):
        upper = certify(banks, resolved, choose_majorant(banks, resolved)).upper
    upper = upper.view(len(filters.stack), -1).amax(dim=1)
    if filters.stack.dtype != torch.float64:
        rounded = upper.float()
        upper = torch.where(
            rounded < upper, rounded * (1 + torch.finfo(rounded.dtype).eps), rounded
        )
    return (upper[0] if is_single else upper).to(filters.stack.device)
