"""The training set, which the pilot and every member of a model share."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from .._runtime.device import to_numpy
from .._runtime.lazy import PART_BYTES, LazyRows
from ._copies import connect, row_ids, sets_of_copies
from ._splits import Split, holdout_splits, informative

_MOST_WEIGHT_RATIO = 10
_ROWS_PER_TURN = 6


class HeldOut(NamedTuple):
    """Outputs (rows, outputs) for some training rows, from models that did not learn from them.

    `distances` are those of the rows' features from such a model's region, or NaN. A row in
    `unfair_rows` has a class that its model never saw, so it is reported but teaches nothing.
    """

    rows: np.ndarray
    outputs: np.ndarray
    distances: Any = None
    unfair_rows: Any = ()

    @classmethod
    def join(cls, parts: Iterable[tuple[np.ndarray, torch.Tensor]]) -> Self | None:
        if not (columns := list(zip(*parts, strict=True))):
            return None
        return cls(np.concatenate(columns[0]), to_numpy(torch.cat(columns[1])))

    def at(self, places: np.ndarray) -> Self:
        distances = None if self.distances is None else self.distances[places]
        return type(self)(self.rows[places], self.outputs[places], distances, self.unfair_rows)

    def fair(self) -> Self:
        return self.at(~np.isin(self.rows, self.unfair_rows))


@dataclass(frozen=True)
class TrainingSet:
    """`targets` is `y` coded as columns, and `weights` are `sample_weights` times class weights.

    `places` has, for each row that was given, the row that stands for it here, or -1. It is None
    where the rows are those that were given. `splits` and `copies`, a number for each row which its
    near-copies share, are None until they are settled.
    """

    X: np.ndarray
    y: np.ndarray
    sample_weights: np.ndarray
    groups: np.ndarray | None
    cv: Any
    is_classification: bool
    places: Any = None
    targets: Any = None
    weights: Any = None
    seed: int = 0
    splits: Any = None
    copies: Any = None

    def __len__(self) -> int:
        return len(self.y)

    @property
    def stratifies(self) -> bool:
        return self.is_classification and self.y.ndim == 1

    def subset(self, rows: np.ndarray, splits: Sequence[Split] = ()) -> Self:
        """Some rows, with `splits` of their own. Many large samples are not copied until read."""
        is_large = self.X.nbytes // len(self) * len(rows) > PART_BYTES
        X: Any = LazyRows.of(self.X, np.asarray) if is_large else self.X
        names = "y", "sample_weights", "groups", "targets", "weights", "copies"
        parts = {name: at[rows] for name in names if (at := getattr(self, name)) is not None}
        return replace(self, X=X[rows], places=None, splits=splits, **parts)

    def sample_rows(self, most: int, seed: int) -> np.ndarray:
        """Random rows, with an equal share for each class as far as it has that many."""
        order = np.random.RandomState(seed).permutation(len(self))
        if self.is_classification and len(self) > most:
            classes = row_ids(self.y)[order]
            by_class = np.argsort(classes, kind="stable")
            ranks = np.empty_like(order)
            ranks[by_class] = np.arange(len(self)) - classes[by_class].searchsorted(
                classes[by_class]
            )
            # Of very many classes, some get several rows, so that each can be learned and tested.
            turns = np.random.RandomState(seed).permutation(classes.max() + 1)[classes]
            order = order[np.lexsort([turns, ranks // _ROWS_PER_TURN])]
        return np.sort(order[:most])

    def with_splits(self, seed: int, are_needed: bool = True) -> Self:
        """Unless they `are_needed` to choose a setting, rows that cannot be split get none."""
        if self.splits is not None:
            return self
        try:
            splits = holdout_splits(self.cv, self.X, self.y, self.groups, self.stratifies, seed)
        except (ValueError, IndexError):
            if are_needed:
                raise
            splits = []
        return replace(self, seed=seed, splits=splits)

    def with_copies(self, find: Callable[[np.ndarray], np.ndarray]) -> Self:
        """Near-copies show only under a kernel, so the first model of these rows must `find` them.

        `find` gives each row an id that its copies share. Its argument is the rows' kinds, and only
        rows of one kind can be copies.
        """
        if self.copies is not None:
            return self
        return replace(self, copies=sets_of_copies(self.X, self.y, self.stratifies, find))

    def leak_free_splits(self) -> Sequence[Split]:
        """In random folds, copies change sides. A user's groups or splitter only leave them out."""
        if self.copies is None or len(np.unique(self.copies)) == len(self):
            return self.splits
        # Each set of copies follows one random member.
        copies = np.unique(self.copies, return_inverse=True)[1]
        order = np.random.RandomState(self.seed).permutation(len(copies))
        leaders = order[np.unique(copies[order], return_index=True)[1]][copies]
        splits = []
        for train, held in self.splits:
            is_held = np.isin(leaders, held)
            if isinstance(self.cv, Real) and self.groups is None:
                splits.append((np.flatnonzero(~is_held), np.flatnonzero(is_held)))
            else:
                held = held[is_held[held] | ~np.isin(copies[held], copies[train])]
                splits.append((train[~np.isin(copies[train], copies[held])], held))
        return informative(splits, self.y, self.stratifies)

    def split_off(self, tested: np.ndarray) -> Split | None:
        """The rows that folds leave out, as they do the only one of a class, against the others."""
        if not isinstance(self.cv, Integral) or len(np.unique(tested)) == len(self):
            return None
        related, left = self.related_rows(), np.setdiff1d(np.arange(len(self)), tested)
        train = np.flatnonzero(~np.isin(related, related[left]))
        return (train, left) if len(train) else None

    def related_rows(self) -> np.ndarray:
        """A number for each row, which the rows of its group and its copies share."""
        rows = np.arange(len(self))
        sets = rows if self.groups is None else np.unique(self.groups, return_inverse=True)[1]
        ids = (np.unique(at, return_index=True, return_inverse=True) for at in (sets, self.copies))
        joined = connect(np.tile(rows, 2), np.concatenate([first[at] for _, first, at in ids]))
        # Copies across groups, such as blank images, can link most rows into one set.
        return joined if np.bincount(joined).max() <= len(self) / 2 else sets

    def calibration_weights(self) -> np.ndarray:
        """Truncated, so that the one held-out error of a heavy row cannot set the calibration."""
        most = _MOST_WEIGHT_RATIO * np.median(self.sample_weights)
        return self.weights * np.minimum(1, most / self.sample_weights)
