"""torch's arguments of a convolution, checked and turned into a geometry."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from .._sklearn.parameters import check_choice, check_integer
from ._geometry import MATRIX, PADDING_MODES, Axis, Geometry

# The padded input of an axis is indexed pixel by pixel.
_MOST_PIXELS = 2**22


@dataclass(frozen=True)
class LayerSettings:
    stride: Any = 1
    padding: Any = "same"
    padding_mode: str = "zeros"
    dilation: Any = 1
    groups: int = 1
    transposed: bool = False
    output_padding: Any = 0
    is_linear: bool = False

    def geometry(self, filter_shape: tuple[int, ...], input_size: Any) -> Geometry:
        """The geometry of one filter bank on inputs of a size, or with None, of every size."""
        if self.is_linear:
            return MATRIX
        check_choice("padding_mode", self.padding_mode, PADDING_MODES)
        check_choice("transposed", self.transposed, (True, False))
        check_integer("groups", self.groups, 1)
        if filter_shape[0] % self.groups:
            raise ValueError(
                f"groups={self.groups} does not divide the first axis of a filter of shape "
                f"{filter_shape}."
            )
        if self.transposed and self.padding_mode != "zeros":
            raise ValueError("A transposed convolution needs padding_mode='zeros', as in torch.")
        taps = filter_shape[2:]
        n_axes = len(taps)
        axes = map(
            self._axis,
            (None,) * n_axes if input_size is None else per_axis("input_size", input_size, n_axes),
            taps,
            per_axis("stride", self.stride, n_axes),
            per_axis("dilation", self.dilation, n_axes),
            self._paddings(n_axes),
            per_axis("output_padding", self.output_padding, n_axes, minimum=0),
        )
        return Geometry(tuple(axes), int(self.groups))

    def _paddings(self, n_axes: int) -> list[tuple[int, int] | None]:
        """The padding before and after each axis, with None for "same"."""
        if isinstance(self.padding, str):
            check_choice("padding, unless it is a number,", self.padding, ("same", "valid"))
            return [None if self.padding == "same" else (0, 0)] * n_axes
        entries = self.padding
        if not isinstance(entries, tuple | list) or all(map(np.isscalar, entries)):
            entries = per_axis("padding", entries, n_axes, minimum=0)
        if len(entries) != n_axes:
            raise ValueError(f"padding must have {n_axes} entries; got {self.padding!r}.")
        pairs = (per_axis("The padding of an axis", entry, 2, minimum=0) for entry in entries)
        return [(before, after) for before, after in pairs]

    def _axis(
        self,
        size: int | None,
        taps: int,
        stride: int,
        dilation: int,
        padding: tuple[int, int] | None,
        output_padding: int,
    ) -> Axis:
        reach = dilation * (taps - 1)
        before, after = padding or (reach // 2, reach - reach // 2)
        if max(reach, stride, before, after) > _MOST_PIXELS:
            raise ValueError(
                f"A filter may span, stride and pad up to {_MOST_PIXELS:,} pixels; got {taps} taps "
                f"with dilation={dilation}, stride={stride} and padding={(before, after)}."
            )
        if output_padding and not (self.transposed and padding):
            raise ValueError(
                "output_padding needs transposed=True and a padding other than 'same'."
            )
        if output_padding >= max(stride, dilation):
            raise ValueError("output_padding must be smaller than the stride or the dilation.")
        given = size
        if self.transposed:
            # Describe the convolution that maps this layer's output back to its input.
            after -= output_padding if padding else stride - 1
            size = None if size is None else (size - 1) * stride + reach + 1 - before - after
        axis = Axis(size, taps, stride, dilation, before, after, self.padding_mode)
        if size is not None and not axis.can_run:
            raise ValueError(
                f"A filter that spans {reach + 1} pixels cannot run on an input side of {given} "
                f"with padding={self.padding!r} and padding_mode={self.padding_mode!r}. "
                "Raise input_size, or change the padding."
            )
        return axis


def per_axis(name: str, value: Any, n_axes: int, minimum: int = 1) -> tuple[int, ...]:
    values = tuple(value) if np.iterable(value) else (value,) * n_axes
    if len(values) != n_axes or not all(
        isinstance(v, Integral) and not isinstance(v, bool) and int(v) >= minimum for v in values
    ):
        raise ValueError(
            f"{name} must be an integer of at least {minimum}, or {n_axes} of them; got {value!r}."
        )
    return tuple(map(int, values))
