"""Finding copies and near-copies among the training samples, by their distance under the kernel."""

import math
from collections.abc import Callable
from itertools import accumulate, chain
from operator import mul

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from .._runtime.device import to_numpy, to_tensor

# Near-copies are closer to each other than this share of the squared distance to any other sample.
_DISTANCE_GAP = 0.02
# Or, once the samples are whitened, their cosine is at least this, and this many times any other.
_LEAST_COSINE = 0.25
_COSINE_GAP = 2.5
# The ridge of that whitening, as a share of a sample's squared length.
_RIDGE = 0.5
# A larger cluster is a feature of the data, such as a class.
_MOST_COPIES_SHARE = 1 / 16
# Distinct rows of a narrower table are often close or equal by chance.
_WIDEST_TABLE = 32
# Data with few distinct samples, each repeated many times, is a designed experiment, not copies.
_FEWEST_ORIGINALS, _MOST_REPEATS = 32, 4


def sets_of_copies(
    X: np.ndarray, y: np.ndarray, stratify: bool, find: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """A number for each row, which those of its copies share that must be held out with it."""
    n_rows, rows = len(y), np.arange(len(y))
    if rows_repeat_by_chance(X, y, rows):
        return rows
    copies = find(row_ids(y) if math.prod(X.shape[1:]) <= _WIDEST_TABLE else np.zeros(n_rows, int))
    if stratify:
        # A class that is one cluster could never be both learned and held out.
        classes = row_ids(y)
        n_sets = np.bincount(np.unique([classes, copies], axis=1)[0])
        copies = row_ids(np.where(n_sets[classes] > 1, copies, n_rows + rows))
    return rows if is_designed(copies.max() + 1, n_rows) else copies


def rows_repeat_by_chance(X: np.ndarray, y: np.ndarray, rows: np.ndarray) -> bool:
    """Whether a table has so few possible rows that new samples will repeat these ones too."""
    if math.prod(X.shape[1:]) > _WIDEST_TABLE:
        return False
    columns = chain((column[rows] for column in X.reshape(len(X), -1).T), [y[rows]])
    counts = accumulate((row_ids(column).max() + 1 for column in columns), mul)
    return all(count < 10 * len(rows) for count in counts)


def is_designed(n_distinct: int, n_rows: int) -> bool:
    return n_distinct < _FEWEST_ORIGINALS and n_rows > _MOST_REPEATS * n_distinct


def row_ids(values: np.ndarray) -> np.ndarray:
    return np.unique(values, return_inverse=True, axis=0 if values.ndim > 1 else None)[1].ravel()


def copies_in_gram(gram: torch.Tensor, kinds: np.ndarray) -> np.ndarray:
    """A number for each row, which its copies share. Rows of different `kinds` are no copies."""
    return connect(np.arange(len(gram)), first_copies(gram, kinds, len(gram)))


def connect(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """A number for each row, which all the rows that these links join to it share."""
    graph = coo_array((np.ones(len(left), bool), (left, right)), shape=(left.max() + 1,) * 2)
    return connected_components(graph, directed=False)[1]


def first_copies(gram: torch.Tensor, kinds: ArrayLike, n_rows: int) -> np.ndarray:
    """For each row of `gram`, which holds some of `n_rows` rows, the first of its copies."""
    most = min(max(4, int(_MOST_COPIES_SHARE * n_rows)), len(gram) // 4)
    own = to_tensor(np.asarray(kinds), gram.device, np.int64)
    return to_numpy((_are_copies(gram, most) & (own[:, None] == own)).byte().argmax(dim=1))


def _are_copies(gram: torch.Tensor, most: int) -> torch.Tensor:
    """For each pair, whether they are equal, or lie in one tight cluster of up to `most` others."""
    count = min(most + 2, len(gram))
    squares = gram.diagonal()[:, None] + gram.diagonal()
    distances = squares.sub(gram, alpha=2)
    distances.masked_fill_(distances <= squares.abs_().mul_(4 * torch.finfo(gram.dtype).eps), 0)
    nearest = distances.topk(count, largest=False).values
    is_gap = nearest < _DISTANCE_GAP * nearest.roll(-1, 1)
    near = distances <= torch.where(is_gap, nearest, 0).amax(dim=1, keepdim=True)

    cosines = _whitened_cosines(gram)
    highest = cosines.topk(count).values
    is_gap = (highest > _COSINE_GAP * highest.roll(-1, 1)) & (highest > _LEAST_COSINE)
    near |= cosines >= torch.where(is_gap, highest, torch.inf).amin(dim=1, keepdim=True)
    return near & near.T


def _whitened_cosines(gram: torch.Tensor) -> torch.Tensor:
    """Features can magnify added noise until a copy is no nearer than any other sample.

    Samples that are merely alike share the leading directions, and only copies share the weak ones
    too. Whitening brings that out. Its Gram matrix is ridge regression's hat matrix.
    """
    centred = gram - gram.mean(dim=0)
    centred -= centred.mean(dim=1, keepdim=True)
    centred.div_(_RIDGE * centred.diagonal().median()).diagonal().add_(1)
    factor, failed = torch.linalg.cholesky_ex(centred)
    if failed:
        return torch.zeros_like(gram)
    hat = torch.cholesky_inverse(factor).neg_()
    scales = hat.diagonal().add_(1).rsqrt()
    return hat.mul_(scales).mul_(scales[:, None]).nan_to_num_(0, 0, 0)
