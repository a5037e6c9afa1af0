"""Exact inner products of int8 rows with AVX2, for which torch has only a plain loop.

Widened to int16, they take three quarters of the time of float32.
"""

from itertools import product
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .compiled import entry_point
from .memory import spans
from .threads import thread_pool

_LANES = 16
# The sums of a tile fill the registers. Its left rows stay in the first-level cache, and a task's
# right rows in the second.
_ROWS, _COLUMNS = 3, 3
_COLUMNS_PER_TASK = 48


def add_scaled_products(
    sums: np.ndarray,
    left: np.ndarray,
    left_steps: np.ndarray,
    right: np.ndarray,
    right_steps: np.ndarray,
) -> None:
    """Add `left @ right.T`, times the steps of each side's rows, to `sums`."""
    wide = _widened(left, _ROWS)

    def add(part: slice) -> None:
        _add_tiles(sums[:, part], wide, left_steps, right[part], right_steps[part])

    list(thread_pool(torch.get_num_threads()).map(add, spans(len(right), _COLUMNS_PER_TASK)))


@entry_point
def _widened(levels: np.ndarray, n_rows: int) -> np.ndarray:
    """With zeros to fill whole tiles of `n_rows`."""
    height, width = levels.shape
    wide = np.empty((height + -height % n_rows, width + -width % _LANES), np.int16)
    wide[height:] = wide[:, width:] = 0
    for y in range(height):
        for x in range(width):
            wide[y, x] = levels[y, x]
    return wide


@intrinsic
def _tile(typing: Any, left: Any, right: Any, row: Any, column: Any, depth: Any) -> Any:
    """The tile's products, row by row."""
    result = types.UniTuple(types.int32, _ROWS * _COLUMNS)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        narrow, wide = (ir.VectorType(ir.IntType(bits), _LANES) for bits in (16, 32))
        zeros = ir.VectorType(ir.IntType(32), _LANES // 2)(None)
        totals = [cgutils.alloca_once_value(builder, zeros) for _ in range(result.count)]

        def load(side: int, count: int, at: Any) -> list[Any]:
            kind, first = signature.args[side], arguments[2 + side]
            array = context.make_array(kind)(context, builder, arguments[side])
            places = ([builder.add(first, first.type(n)), at] for n in range(count))
            pointers = (cgutils.get_item_pointer(context, builder, kind, array, n) for n in places)
            vectors = (builder.bitcast(pointer, narrow.as_pointer()) for pointer in pointers)
            return [builder.sext(builder.load(vector, align=2), wide) for vector in vectors]

        def add_pairs(vector: Any) -> Any:
            count = vector.type.count
            kind = ir.VectorType(ir.IntType(32), count // 2)
            masks = (kind([*range(first, count, 2)]) for first in range(2))
            return builder.add(*(builder.shuffle_vector(vector, vector, at) for at in masks))

        steps = cgutils.intp_t(0), arguments[-1], cgutils.intp_t(_LANES)
        with cgutils.for_range_slice(builder, *steps) as (at, _):
            pairs = product(load(0, _ROWS, at), load(1, _COLUMNS, at))
            for total, (a, b) in zip(totals, pairs, strict=True):
                # LLVM knows this as vpmaddwd.
                added = add_pairs(builder.mul(a, b))
                builder.store(builder.add(builder.load(total), added), total)
        sums = [*map(builder.load, totals)]
        while sums[0].type.count > 1:
            sums = [*map(add_pairs, sums)]
        scalars = [builder.extract_element(own, cgutils.int32_t(0)) for own in sums]
        return context.make_tuple(builder, result, scalars)

    return result(left, right, row, column, depth), emit


@entry_point
def _add_tiles(
    sums: np.ndarray,
    left: np.ndarray,
    left_steps: np.ndarray,
    right: np.ndarray,
    right_steps: np.ndarray,
) -> None:
    (height, width), wide = sums.shape, _widened(right, _COLUMNS)
    for row in range(0, height, _ROWS):
        for column in range(0, width, _COLUMNS):
            for index, total in enumerate(_tile(left, wide, row, column, left.shape[1])):
                y, x = row + index // _COLUMNS, column + index % _COLUMNS
                if y < height and x < width:
                    sums[y, x] += np.float32(total) * left_steps[y] * right_steps[x]
