"""Turning `cv` and `groups` into the splits on which settings are chosen."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn.model_selection import GroupKFold, GroupShuffleSplit, check_cv

# The rows that are trained on, and those that are held out.
Split = tuple[np.ndarray, np.ndarray]

_ENOUGH_HELD_OUT_ROWS, _MOST_SPLITS = 500, 10


def check_cv_parameter(cv: Any) -> None:
    if isinstance(cv, Integral):
        valid = int(cv) >= 2
    elif isinstance(cv, Real):
        valid = 0 < float(cv) < 1
    else:
        valid = not isinstance(cv, str) and (hasattr(cv, "split") or hasattr(cv, "__len__"))
    if not valid:
        raise ValueError(
            "cv must be a number of folds (at least 2), a fraction between 0 and 1, a splitter "
            f"or a list of (train, test) indices; got {cv!r}."
        )


def holdout_splits(
    cv: Any, X: np.ndarray, y: np.ndarray, groups: np.ndarray | None, stratify: bool, seed: int
) -> list[Split]:
    """Pairs of training and held-out rows. Empty if the data is too small to hold any out."""
    if not isinstance(cv, Real):
        splitter = check_cv(cv)
    elif groups is None:
        return _deal_rows(cv, y if stratify else np.zeros(len(y)), seed)
    elif (n_groups := len(np.unique(groups))) < 2:
        raise ValueError(
            "All samples are in one group, so none can be held out. Pass at least two groups, "
            "or none."
        )
    elif isinstance(cv, Integral):
        splitter = GroupKFold(min(int(cv), n_groups), shuffle=True, random_state=seed)
    else:
        splitter = GroupShuffleSplit(1, test_size=_count(cv, n_groups), random_state=seed)

    rows = np.arange(len(y))
    splits = [(rows[train], rows[held_out]) for train, held_out in splitter.split(X, y, groups)]
    if not splits or not all(len(part) for split in splits for part in split):
        raise ValueError(f"cv={cv!r} must give splits with both training and held-out samples.")
    return informative(splits, y, stratify)


def enough_splits(splits: Sequence[Split]) -> Sequence[Split]:
    """Each split costs a fit, so take only as many as a steady score needs.

    They are taken from the end, where a splitter for time series has its longest training part.
    """
    for count in range(1, _MOST_SPLITS):
        if sum(len(held_out) for _, held_out in splits[-count:]) >= _ENOUGH_HELD_OUT_ROWS:
            return splits[-count:]
    return splits[-_MOST_SPLITS:]


def informative(splits: list[Split], y: np.ndarray, stratify: bool) -> list[Split]:
    if stratify:
        # A class that a split never trains on would make learning nothing look best.
        splits = [(train, held_out[np.isin(y[held_out], y[train])]) for train, held_out in splits]
    return [split for split in splits if all(map(len, split))]


def _deal_rows(cv: Real, strata: np.ndarray, seed: int) -> list[Split]:
    """Stratified random splits which, unlike scikit-learn's, take classes of any size."""
    _, strata, sizes = np.unique(strata, return_inverse=True, return_counts=True)
    rows = np.random.RandomState(seed).permutation(len(strata))
    # Holding out the only member of a class would say nothing about any setting.
    rows = rows[sizes[strata[rows]] > 1]
    rows = rows[np.argsort(strata[rows], kind="stable")]
    if not len(rows):
        return []
    if isinstance(cv, Integral):
        folds = [rows[fold :: int(cv)] for fold in range(min(int(cv), len(rows)))]
    else:
        count = _count(cv, len(rows))
        folds = [rows[np.arange(count) * len(rows) // count]]
    return [(np.delete(np.arange(len(strata)), fold), np.sort(fold)) for fold in folds]


def _count(fraction: Real, total: int) -> int:
    return min(max(1, round(float(fraction) * total)), total - 1)
