"""Merging equal rows into weights, and leaving out those that have none.

A weight of zero must equal a row left out, and a whole weight so many copies of the row, in any
order. So copies are merged into weights, and weighted rows are ordered by their content. All that
is then drawn by position, such as folds, batches and the images that steps learn from, agrees.
"""

import hashlib
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
from sklearn.model_selection import check_cv
from sklearn.utils import check_array

from .._runtime.lazy import PART_BYTES, is_memory_map
from .._runtime.memory import HOST, require_memory, spans
from .._sklearn.inputs import unmasked
from ._copies import is_designed, row_ids, rows_repeat_by_chance
from ._set import TrainingSet

_SKETCHED_VALUES, _VALUES_PER_BAND = 1024, 2**16
# With more distinct rows than this, and than one batch, a fit is not worth a sorted copy of X.
MOST_MERGED_ROWS = 4000


def validate_weights(sample_weight: Any, n_rows: int) -> np.ndarray:
    if sample_weight is None or isinstance(sample_weight, Real):
        sample_weight = np.full(n_rows, 1.0 if sample_weight is None else sample_weight)
    weights = one_per_row(sample_weight, n_rows, "sample_weight", np.float64)
    if weights.min() < 0:
        raise ValueError(
            f"Negative values in data passed to `sample_weight`: sample {weights.argmin()} has "
            f"{weights.min():g}. Use 0 to leave a sample out."
        )
    if not weights.any():
        raise ValueError("Every sample_weight is zero. Give at least one sample a positive weight.")
    return weights


def merged(data: TrainingSet, most_rows: int, is_kernel: bool) -> TrainingSet:
    """Without rows of zero weight and, up to `most_rows` distinct ones, merged and sorted.

    A large memory map is not, since that would read it all into memory.
    """
    X, y, weights, groups, cv = data.X, data.y, data.sample_weights, data.groups, data.cv
    present = np.flatnonzero(weights)
    most_rows *= X.nbytes <= PART_BYTES or not is_memory_map(X)
    n_sketches = len(np.unique(row_sketches(X)[present]))
    is_plain = n_sketches == len(present) and not np.ptp(weights[present])
    contents = None if is_plain or n_sketches > most_rows else _contents(X, present, most_rows)
    if contents is None and len(present) == len(X):
        return data

    try:
        roles = _roles(data, present)
    except (ValueError, IndexError):
        # The fit raises this again if it needs the splits.
        roles = np.zeros((0, len(X)), np.int8)
    rows, places = present, np.arange(len(present))
    if contents is not None:
        labels = [row_ids(at[present]) for at in (y, groups) if at is not None]
        keys = np.column_stack([contents, *labels, *roles[:, present]])
        firsts, ids = np.unique(keys, axis=0, return_index=True, return_inverse=True)[1:]
        if not is_designed(len(firsts), len(present)) and not rows_repeat_by_chance(X, y, present):
            is_weighted = np.ptp(np.bincount(ids.ravel(), weights[present])) and not is_kernel
            order = np.arange(len(firsts)) if is_weighted else firsts.argsort()
            rows, places = present[firsts[order]], order.argsort()[ids.ravel()]
    if np.array_equal(rows, np.arange(len(X))):
        return data

    what = f"A copy of the {len(rows):,} samples that have a weight"
    require_memory(X[0].nbytes * len(rows), HOST, what, "Take the other samples out of X.")
    if splits := [(np.flatnonzero(role & 1), np.flatnonzero(role & 2)) for role in roles[:, rows]]:
        cv = [split for split in splits if all(map(len, split))] or splits
    given_places = np.full(len(X), -1)
    given_places[present] = places
    return replace(
        data,
        X=X[np.ix_(rows, rows)] if is_kernel else X[rows],
        y=y[rows],
        sample_weights=np.bincount(places, weights[present]),
        groups=None if groups is None else groups[rows],
        cv=cv,
        places=given_places,
    )


def one_per_row(values: Any, n_rows: int, name: str, dtype: Any) -> np.ndarray:
    values = check_array(unmasked(values, name), ensure_2d=False, dtype=dtype, input_name=name)
    if values.shape != (n_rows,):
        raise ValueError(f"{name} must have shape ({n_rows},); got {values.shape}.")
    return values


def row_sketches(X: np.ndarray) -> np.ndarray:
    """A cheap number for each row. Rows with different ones are not copies."""
    size = X[0].size
    places = np.unique(np.random.RandomState(0).randint(size, size=_SKETCHED_VALUES))
    index: Any = np.unravel_index(places, X.shape[1:]) if size > _SKETCHED_VALUES else ()
    sketches, ramp = np.empty(len(X)), _ramp(len(places) if index else size)
    for rows in spans(len(X), _VALUES_PER_BAND // len(ramp)):
        # In one layout and dtype, equal rows give equal sums wherever they stand.
        values = np.array(X[rows, *index], np.float64, order="C").reshape(-1, len(ramp))
        with np.errstate(over="ignore", invalid="ignore"):
            sketches[rows] = np.nansum(values * ramp, axis=1)
    return sketches


def _ramp(length: int) -> np.ndarray:
    return np.sqrt(np.arange(length) + np.pi)


def _contents(X: np.ndarray, rows: np.ndarray, most: int) -> np.ndarray | None:
    """The rank of each row's content, or None if there are more than `most` different ones.

    The order is by sums of the values, so it does not depend on their dtype.
    """
    sums: dict[bytes, tuple[float, float]] = {}
    digests, ramp = [], _ramp(X[0].size)
    for row in rows:
        digests.append(digest := hashlib.sha256(X[row].tobytes()).digest())
        if digest not in sums:
            values = np.nan_to_num(X[row].ravel().astype(np.float64))
            sums[digest] = values.sum(), (values * ramp).sum()
        if len(sums) > most:
            return None
    ranks = {key: rank for rank, key in enumerate(sorted(sums, key=lambda key: (sums[key], key)))}
    return np.array([ranks[digest] for digest in digests])


def _roles(data: TrainingSet, present: np.ndarray) -> np.ndarray:
    """For each of a user's splits and each row: 1 if it is trained on, 2 if it is held out."""
    if isinstance(data.cv, Real):
        return np.zeros((0, len(data.X)), np.int8)
    # A splitter must not see the rows that are left out. A list of splits counts them.
    rows = present if hasattr(data.cv, "split") else np.arange(len(data.X))
    X = data.X if len(rows) == len(data.X) else data.X[rows]
    groups = None if data.groups is None else data.groups[rows]
    splits = list(check_cv(data.cv).split(X, data.y[rows], groups))
    roles = np.zeros((len(splits), len(data.X)), np.int8)
    for role, (train, held_out) in zip(roles, splits, strict=True):
        role[rows[train]] |= 1
        role[rows[held_out]] |= 2
    return roles
