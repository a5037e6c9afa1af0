"""The innermost loops of the fused CPU kernels: two rows of a layer, tile by tile.

Numba's vectoriser does not keep sums in registers across a loop, so they are written as LLVM
instructions. A place in the arena is (start, pitch, area), counted in vectors. The arena begins
with a spare row, and a place that starts at 0 is nowhere.
"""

from collections.abc import Callable
from itertools import product
from typing import Any

import numba
from numba.core import cgutils, types
from numba.extending import intrinsic

from ..._runtime.vectors import LANES, LLVM_VECTOR, broadcast
from .._layout import BLUR, POOL

# The registers to spend on sums: half of those there are.
_SUMS = 16 if LANES == 16 else 8

# A tile is two rows high, so that it can be pooled in registers, and at most this wide.
TILE_ROWS = 2
TILE_COLUMNS = 4
# The output channels of a tile that is four, or two, pixels wide.
NARROW, WIDE = _SUMS // 8, _SUMS // 4

NOWHERE = 0, 0, 0
_ZEROS = LLVM_VECTOR(None)


class _Instructions:
    """Emitted into the function that Numba builds. `plus`, `times` and `less` take integers."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def offset(self, pointer: Any, count: Any, stride: Any = 1) -> Any:
        return self.builder.gep(pointer, [self.times(count, stride)], inbounds=True)

    def vectors(self, pointer: Any) -> Any:
        return self.builder.bitcast(pointer, LLVM_VECTOR.as_pointer())

    def load(self, pointer: Any) -> Any:
        return self.builder.load(pointer, align=4)

    def store(self, value: Any, pointer: Any) -> None:
        self.builder.store(value, pointer, align=4)

    def variable(self, value: Any) -> Any:
        return cgutils.alloca_once_value(self.builder, value)

    def broadcast(self, pointer: Any) -> Any:
        return broadcast(self.builder, self.load(pointer))

    def add(self, a: Any, b: Any) -> Any:
        return self.builder.fadd(a, b, flags=["contract"])

    def multiply_add(self, a: Any, b: Any, c: Any) -> Any:
        return self.add(self.builder.fmul(a, b, flags=["contract"]), c)

    def plus(self, a: Any, b: Any) -> Any:
        return self.builder.add(_int(a), _int(b))

    def times(self, a: Any, b: Any) -> Any:
        return self.builder.mul(_int(a), _int(b))

    def less(self, a: Any, b: Any) -> Any:
        return self.builder.icmp_signed("<", _int(a), _int(b))

    def zero_up_to(self, value: Any, floor: float) -> Any:
        is_above = self.builder.fcmp_ordered(">", value, _everywhere(floor))
        return self.builder.select(is_above, value, _ZEROS)


def _int(number: Any) -> Any:
    return cgutils.intp_t(number) if isinstance(number, int) else number


def _everywhere(number: float) -> Any:
    return LLVM_VECTOR([number] * LANES)


class _Blur:
    """Adds one channel's strip to the three pooled rows that it reaches, two columns at a time.

    A pooled pixel also needs the column after its own two, and so is written one step late.
    """

    def __init__(self, do: _Instructions, row: Any, pitch: Any, spare: Any, shape: Any) -> None:
        top, height, _ = shape
        has_above, has_below = do.less(0, top), do.less(do.plus(top, TILE_ROWS), height)
        above, below = do.offset(row, -1, pitch), do.offset(row, 1, pitch)
        # The border's share goes to the spare row. The first row starts from the border's zeros.
        self.above = do.builder.select(has_above, above, spare)
        self.below = do.builder.select(has_below, below, spare)
        self.do, self.row, self.so_far = do, row, do.builder.select(has_above, row, above)
        self.lefts, self.sums = ([do.variable(_ZEROS) for _ in range(TILE_ROWS)] for _ in range(2))

    def begin(self, firsts: list[Any], seconds: list[Any]) -> None:
        do = self.do
        for first, second, left, total in zip(firsts, seconds, self.lefts, self.sums, strict=True):
            do.store(do.multiply_add(_everywhere(3), do.add(first, second), do.load(left)), total)
            do.store(second, left)

    def finish(self, x: Any, rights: list[Any]) -> None:
        do, near, far = self.do, _everywhere(3 / 64), _everywhere(1 / 64)
        upper, lower = map(do.add, map(do.load, self.sums), rights)
        above, so_far = do.offset(self.above, x), do.load(do.offset(self.so_far, x))
        do.store(do.multiply_add(near, do.add(upper, lower), so_far), do.offset(self.row, x))
        do.store(do.multiply_add(far, upper, do.load(above)), above)
        do.store(do.builder.fmul(far, lower), do.offset(self.below, x))


class _Strip:
    """Emits the convolution, ReLU and pooling of a few output channels, all in registers."""

    def __init__(self, do: _Instructions, n_channels: int, has_lanes: bool, values: Any) -> None:
        arena, weights, self.source, self.kept, self.target, bank, self.shape, first = values
        filters_at, offsets_at, self.c_in, c_out = bank
        self.do, self.arena, self.n_columns = (
            do,
            do.vectors(arena),
            _SUMS // TILE_ROWS // n_channels,
        )
        self.pixels = list(product(range(TILE_ROWS), range(self.n_columns)))
        self.read_weight = do.load if has_lanes else do.broadcast
        weights = do.vectors(weights) if has_lanes else weights
        # A tile that reaches past the last output channel computes the first again, for nothing.
        channels = [do.plus(first, n) for n in range(n_channels)]
        self.are_real = [do.less(n, c_out) for n in channels]
        self.channels = [do.builder.select(do.less(n, c_out), n, first) for n in channels]
        filters, offsets = do.offset(weights, filters_at), do.offset(weights, offsets_at)
        self.filters = [do.offset(filters, do.times(n, 9), self.c_in) for n in self.channels]
        self.offsets = [do.offset(offsets, n) for n in self.channels]

    def emit(self, pooling: str | None, floor: float, step: int) -> None:
        do, width, rows = self.do, self.shape[2], self._rows(self.target)
        blurs = [*map(self._blur, rows, self.are_real)] if pooling == BLUR else []
        n_tiles = do.builder.sdiv(do.plus(width, self.n_columns - 1), _int(self.n_columns))
        with cgutils.for_range(do.builder, n_tiles) as loop:
            left = do.times(loop.index, self.n_columns)
            tiles = self._activations(left, floor, step)
            with do.builder.if_then(do.less(0, self.kept[0])):
                for tile, row in zip(tiles, self._rows(self.kept), strict=True):
                    for y, x in self.pixels:
                        do.store(
                            tile[y, x], do.offset(do.offset(row, y, self.kept[1]), do.plus(left, x))
                        )
            for x in range(0, self.n_columns, 2):
                column = do.plus(do.times(loop.index, self.n_columns // 2), x // 2)
                firsts, seconds = (
                    [[tile[0, at], tile[1, at]] for tile in tiles] for at in (x, x + 1)
                )
                if pooling == POOL:
                    for row, first, second in zip(rows, firsts, seconds, strict=True):
                        do.store(do.add(do.add(*first), do.add(*second)), do.offset(row, column))
                with do.builder.if_then(do.less(0, column), likely=True):
                    for blur, first in zip(blurs, firsts, strict=False):
                        blur.finish(do.plus(column, -1), first)
                for blur, first, second in zip(blurs, firsts, seconds, strict=False):
                    blur.begin(first, second)
        column = do.plus(do.times(n_tiles, self.n_columns // 2), -1)
        with do.builder.if_then(do.less(do.times(column, 2), width)):
            for blur in blurs:
                blur.finish(column, [_ZEROS] * TILE_ROWS)

    def _blur(self, row: Any, is_real: Any) -> _Blur:
        """It adds to what is there, so a channel that is computed again goes to the spare row."""
        select, spare = self.do.builder.select, self.arena
        own, pitch = select(is_real, row, spare), select(is_real, self.target[1], _int(0))
        return _Blur(self.do, own, pitch, spare, self.shape)

    def _rows(self, place: Any) -> list[Any]:
        return [
            self.do.offset(self.do.offset(self.arena, place[0]), n, place[2]) for n in self.channels
        ]

    def _activations(self, left: Any, floor: float, step: int) -> list[dict[tuple[int, int], Any]]:
        """One tile of each channel. Pixels past the image's edge are the border's zeros."""
        do, (start, pitch, area), (top, height, width) = self.do, self.source, self.shape
        sums = [{at: do.variable(self.read_weight(n)) for at in self.pixels} for n in self.offsets]
        corner = do.offset(do.offset(self.arena, start), left, step)
        do.builder.assume(do.less(0, self.c_in))
        with cgutils.for_range(do.builder, self.c_in) as loop:
            plane = do.offset(corner, loop.index, area)
            for dy, dx, (filters, tile) in product(
                range(3), range(3), zip(self.filters, sums, strict=True)
            ):
                weight = self.read_weight(do.offset(do.offset(filters, loop.index, 9), 3 * dy + dx))
                for (y, x), total in tile.items():
                    pixel = do.load(
                        do.offset(do.offset(plane, step * y + dy, pitch), step * x + dx)
                    )
                    do.store(do.multiply_add(weight, pixel, do.load(total)), total)

        def is_inside(y: int, x: int) -> Any:
            return do.builder.and_(
                do.less(do.plus(top, y), height), do.less(do.plus(left, x), width)
            )

        with do.builder.if_then(do.builder.not_(is_inside(*self.pixels[-1])), likely=False):
            for tile, at in product(sums, self.pixels):
                do.store(do.builder.select(is_inside(*at), do.load(tile[at]), _ZEROS), tile[at])
        return [{at: do.zero_up_to(do.load(tile[at]), floor) for at in tile} for tile in sums]


def make_strip(
    n_channels: int, pooling: str | None, floor: float = 0.0, step: int = 1
) -> Callable[..., None]:
    """Two rows of a layer, in tiles of `n_channels` output channels. A `floor` of 0 is the ReLU.

    The result takes the arena, the weights, and the places of the input, of the activations and of
    those pooled. Then `bank` is (filters' start, offsets' start, c_in, c_out), and `shape` is
    (top row, height, width).
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        arrays = (
            context.make_array(kind)(context, builder, array).data
            for kind, array in zip(signature.args[:2], arguments, strict=False)
        )
        tuples = (cgutils.unpack_tuple(builder, at) for at in arguments[2:-1])
        has_lanes, values = signature.args[1].ndim == 2, (*arrays, *tuples, arguments[-1])
        _Strip(_Instructions(builder), n_channels, has_lanes, values).emit(pooling, floor, step)

    @intrinsic
    def channels(
        typing: Any,
        arena: Any,
        weights: Any,
        source: Any,
        kept: Any,
        target: Any,
        bank: Any,
        shape: Any,
        out: Any,
    ) -> Any:
        return types.void(arena, weights, source, kept, target, bank, shape, out), emit

    @numba.njit(no_cpython_wrapper=True, _nrt=False)
    def strip(
        arena: Any, weights: Any, source: Any, kept: Any, target: Any, bank: Any, shape: Any
    ) -> None:
        for out in range(0, bank[3], n_channels):
            channels(arena, weights, source, kept, target, bank, shape, out)

    return strip
