"""Turning `cv` and `groups` into the splits on which settings are chosen."""

from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn.model_selection import GroupKFold, GroupShuffleSplit, check_cv

from ._problem import Split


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
            "or set flow_time to a number and early_stopping=False."
        )
    elif isinstance(cv, Integral):
        splitter = GroupKFold(min(int(cv), n_groups), shuffle=True, random_state=seed)
    else:
        splitter = GroupShuffleSplit(1, test_size=_count(cv, n_groups), random_state=seed)

    rows = np.arange(len(y))
    splits = [(rows[train], rows[held_out]) for train, held_out in splitter.split(X, y, groups)]
    if not splits or not all(len(part) for split in splits for part in split):
        raise ValueError(f"cv={cv!r} must give splits with both training and held-out samples.")
    if stratify:
        # A class that a split never trains on would make learning nothing look best.
        splits = [(train, held_out[np.isin(y[held_out], y[train])]) for train, held_out in splits]
    return [split for split in splits if len(split[1])]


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
    return [(np.setdiff1d(np.arange(len(strata)), fold), np.sort(fold)) for fold in folds]


def _count(fraction: Real, total: int) -> int:
    return min(max(1, round(float(fraction) * total)), total - 1)
