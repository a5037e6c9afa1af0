"""Finding near-copies where no Gram matrix of all the rows is at hand."""

import math
from collections.abc import Iterator

import numpy as np
import torch

from .._runtime.device import to_numpy, to_tensor
from ..training._copies import connect, copies_in_gram, first_copies
from ._batches import BatchSolver, Model

# The rows are searched within the leaves of a few random projection trees.
_LEAF_ROWS, _N_TREES, _N_PIVOTS = 512, 3, 64
_HARMLESS_ROWS_PER_COLUMN, _FEWEST_SAMPLED_ROWS = 100, 192


def copies_in_space(solver: BatchSolver, seed: int, kinds: np.ndarray) -> np.ndarray:
    """`copies_in_gram` at a cost that is linear in the rows."""
    if _has_too_many_originals_to_leak(solver, seed, kinds):
        return np.arange(len(kinds))
    leaves = list(_nearby_rows(solver, len(kinds), seed))
    jobs = ((rows, (kinds[rows].tolist(), len(kinds))) for rows in leaves)
    firsts = zip(leaves, solver.map_grams(first_copies, jobs), strict=True)
    return connect(np.concatenate(leaves), np.concatenate([rows[at] for rows, at in firsts]))


def _has_too_many_originals_to_leak(solver: BatchSolver, seed: int, kinds: np.ndarray) -> bool:
    """A linear model cannot memorise many more distinct rows than it has columns.

    Their number follows from the pairs of copies in a sample, as in the birthday problem.
    """
    n_harmless = _HARMLESS_ROWS_PER_COLUMN * solver.space.n_coefficients
    # At that number, a sample of this size holds about ten pairs or more.
    size = max(_FEWEST_SAMPLED_ROWS, math.isqrt(40 * n_harmless))
    if not solver.column_space or len(kinds) < 2 * size:
        return False
    rows = np.sort(np.random.RandomState(seed).permutation(len(kinds))[:size])
    counts = np.bincount(copies_in_gram(solver.space.gram(rows), kinds[rows]))
    return bool(counts @ (counts - 1) * 2 * n_harmless < size**2)


def _nearby_rows(solver: BatchSolver, n_rows: int, seed: int) -> Iterator[np.ndarray]:
    """Sets of rows, such that two copies very likely meet in one."""
    random, rows = np.random.RandomState(seed), np.arange(n_rows)
    depth = math.ceil(math.log2(n_rows / _LEAF_ROWS))
    if depth <= 1:
        yield rows
        return
    # Directions within the span of the data see more of the signal than of any added noise.
    pivots = np.sort(random.permutation(n_rows)[:_N_PIVOTS])
    mixtures = random.standard_normal((_N_PIVOTS, _N_TREES * depth))
    alpha = to_tensor(mixtures - mixtures.mean(axis=0), solver.problem.targets.device, np.float64)
    directions = Model(alpha, solver.space.lift(pivots, alpha), torch.zeros_like(alpha[0]))
    for tree in to_numpy(solver.predict(rows, directions)).T.reshape(_N_TREES, depth, n_rows):
        leaves = [random.permutation(n_rows)]
        for level in tree:
            ordered = (leaf[np.argsort(level[leaf], kind="stable")] for leaf in leaves)
            leaves = [half for leaf in ordered for half in np.array_split(leaf, 2)]
        yield from map(np.sort, leaves)
