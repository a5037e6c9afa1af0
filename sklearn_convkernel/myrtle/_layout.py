"""The layers of a Myrtle network."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple

Layout = tuple[int | str, ...]

POOL, BLUR, STRIDE = "pool", "blur", "stride"

_MYRTLE7: Layout = (1, 2, POOL, 4, 8, POOL, 16, 32)
LAYOUTS: dict[str, Layout] = {
    "myrtle5": (1, 2, POOL, 4, POOL, 8),
    "myrtle7": _MYRTLE7,
    "myrtle10": (1, 2, 4, POOL, 8, 16, 32, POOL, 32, 32, 32),
    "myrtle11": _MYRTLE7 + (POOL, 32, 32) * 1,
    "myrtle15": _MYRTLE7 + (POOL, 32, 32) * 3,
}
# Each further narrow layer would lose more of the image than its wider view gains.
_MOST_MIDDLE_LAYERS = 3


class Layer(NamedTuple):
    """A 3x3 convolution and a ReLU on images of a given size, and perhaps a pooling.

    POOL adds 2x2 blocks. BLUR is the anti-aliased mean: (1, 3, 3, 1) / 8 on each axis, at stride 2.
    STRIDE convolves only the even rows and columns, and then blurs.
    """

    in_channels: int
    out_channels: int
    height: int
    width: int
    pooling: str | None

    @property
    def output_sides(self) -> tuple[int, int]:
        height, width = self.convolved_sides
        return (halve(height), halve(width)) if self.pooling else (height, width)

    @property
    def step(self) -> int:
        return 2 if self.pooling == STRIDE else 1

    @property
    def convolved_sides(self) -> tuple[int, int]:
        return math.ceil(self.height / self.step), math.ceil(self.width / self.step)

    @property
    def is_blurred(self) -> bool:
        return self.pooling in (BLUR, STRIDE)

    @property
    def n_weights(self) -> int:
        return 9 * self.in_channels * self.out_channels

    @property
    def flops(self) -> int:
        return 2 * self.n_weights * math.prod(self.convolved_sides)


def resolve_layout(architecture: Any, sides: Sequence[int], for_small_images: str) -> Layout:
    """Turn an estimator's `architecture` into a checked layout."""
    if isinstance(architecture, str):
        if architecture == "auto":
            area = math.prod(sides)
            architecture = (
                for_small_images if area < 48**2 else "myrtle11" if area < 128**2 else "myrtle15"
            )
        if architecture in LAYOUTS:
            return LAYOUTS[architecture]
    elif isinstance(architecture, Sequence) and _is_layout(architecture):
        return tuple(str(step) if isinstance(step, str) else int(step) for step in architecture)
    raise ValueError(
        f"architecture must be 'auto', {', '.join(map(repr, LAYOUTS))} or a layout such as "
        f"{LAYOUTS['myrtle5']}: positive channel counts, each followed by at most one 'pool', "
        f"'blur' or 'stride'. Got {architecture!r}."
    )


def anti_aliased_layout(sides: Sequence[int], stride: bool = False) -> Layout:
    """A layout that ends at about eight pixels a side. On larger images it pools early."""
    n_halvings = round(math.log2(max(sides) / 8))
    if n_halvings <= 2:
        return (1, STRIDE, 2, 4, 8) if stride else (1, 2, BLUR, 4, BLUR, 8)
    n_middle = min(n_halvings - 2, _MOST_MIDDLE_LAYERS) - stride
    return 1, STRIDE if stride else BLUR, 2, BLUR, *(4, BLUR) * n_middle, 8


def trace_layers(layout: Layout, channels: int, height: int, width: int) -> list[Layer]:
    """Follow an image of the given shape through a layout."""
    layers: list[Layer] = []
    for step in layout:
        if isinstance(step, int):
            layers.append(Layer(channels, step, height, width, pooling=None))
            channels = step
        else:
            layers[-1] = layers[-1]._replace(pooling=step)
            height, width = layers[-1].output_sides
    return layers


def halve(side: int) -> int:
    """A side after pooling. An odd side is extended with zeros, so that no pixel is lost."""
    return (side + 1) // 2


def _is_layout(steps: Sequence[Any]) -> bool:
    def is_width(step: Any) -> bool:
        return isinstance(step, Integral) and int(step) > 0

    return len(steps) > 0 and all(
        is_width(step) or (step in (POOL, BLUR, STRIDE) and is_width(previous))
        for previous, step in zip([None, *steps], steps, strict=False)
    )
