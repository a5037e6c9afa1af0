"""Reading a recorded convolution or matrix product as a filter with a geometry."""

from dataclasses import dataclass, replace

import torch

from ..operators import MATRIX, Geometry, LayerSettings
from ..recording import Layout, Operation, Padding, Value, find_padding

# The names of the two factors of each matrix product.
_FACTORS = {
    "mm": ("self", "mat2"),
    "bmm": ("self", "mat2"),
    "mv": ("self", "vec"),
    "dot": ("self", "tensor"),
    "addmm": ("mat1", "mat2"),
    "addmv": ("mat", "vec"),
    "baddbmm": ("batch1", "batch2"),
}
PRODUCTS = {"convolution", *_FACTORS}


@dataclass(frozen=True, eq=False)
class Product:
    """A linear map from `operand` to the operation's result, whose matrix does not vary.

    `filter` has the values of `weight`, and lies in its memory as `filter_layout` says, if any
    layout does. In a matrix product it has one tap, and a group for each of a batch of different
    matrices. `channel_axis` is the axis of the result that runs over the filter's outputs.
    """

    operation: Operation
    operand: Value
    weight: Value
    filter: torch.Tensor
    filter_layout: Layout | None
    geometry: Geometry
    padding: Padding
    channel_axis: int | None
    transposed: bool = False
    scale: float = 1.0

    @property
    def is_linear(self) -> bool:
        return self.operation.name in _FACTORS

    @property
    def input_size(self) -> tuple[int, ...]:
        if self.is_linear:
            return ()
        return tuple(a.outputs if self.transposed else a.inputs for a in self.geometry.axes)


def read_product(operation: Operation) -> Product | None:
    if operation.name == "convolution":
        return _read_convolution(operation)
    return _read_matrix_product(operation) if operation.name in _FACTORS else None


def per_weight(
    gains: torch.Tensor, filter_: torch.Tensor, groups: int, transposed: bool
) -> torch.Tensor:
    """Shape a gain, or one for each output channel, for broadcasting against a filter."""
    if transposed and gains.numel() > 1:
        gains = gains.view(groups, -1).repeat_interleave(len(filter_) // groups, dim=0)
    return gains.view(*gains.shape, *[1] * (filter_.ndim - gains.ndim))


def _read_convolution(operation: Operation) -> Product | None:
    arguments = operation.arguments
    images, weight, transposed = arguments["input"], arguments["weight"], arguments["transposed"]
    if weight.constant is None or not (images.layout.size and operation.results):
        return None
    n_axes = len(weight.shape) - 2
    stride, zeros, dilation, extra = (
        tuple(arguments[name]) * (n_axes // len(arguments[name]))
        for name in ("stride", "padding", "dilation", "output_padding")
    )
    settings = LayerSettings(
        stride,
        zeros,
        "zeros",
        dilation,
        arguments["groups"],
        transposed,
        extra if transposed else 0,
    )
    geometry = settings.geometry(weight.shape, images.shape[2:])
    padding = Padding([], []) if transposed else find_padding(images)
    if padding.borders:
        pairs = zip(geometry.axes, padding.borders, strict=True)
        geometry = replace(geometry, axes=tuple(axis.reading(*border) for axis, border in pairs))
    return Product(
        operation, images, weight, weight.constant, weight.layout, geometry, padding, 1, transposed
    )


def _read_matrix_product(operation: Operation) -> Product | None:
    left, right = (operation.arguments[name] for name in _FACTORS[operation.name])
    operand, weight = (left, right) if left.varies else (right, left)
    if not operand.varies or weight.constant is None or not weight.layout.size:
        return None
    matrices, layout = weight.constant, weight.layout
    channel_axis: int | None = -1 if weight is right or len(operand.shape) == 1 else -2
    if matrices.ndim == 1:
        matrices, channel_axis = matrices[None], None
        layout = Layout(tuple(matrices.shape), (0, *layout.strides), layout.offset)
    elif weight is right:
        matrices, layout = matrices.mT, layout.permuted(*range(matrices.ndim - 2), -1, -2)
    groups = len(matrices) if matrices.ndim == 3 and layout.strides[0] else 1
    filter_ = (matrices[:groups].flatten(0, 1) if matrices.ndim == 3 else matrices)[..., None]
    row_stride, column_stride = layout.strides[-2:]
    is_view = groups == 1 or layout.strides[0] == row_stride * layout.shape[1]
    return Product(
        operation,
        operand,
        weight,
        filter_,
        Layout(tuple(filter_.shape), (row_stride, column_stride, 1), layout.offset)
        if is_view
        else None,
        replace(MATRIX, groups=groups),
        Padding([], []),
        channel_axis,
        scale=operation.arguments.get("alpha", 1.0),
    )
