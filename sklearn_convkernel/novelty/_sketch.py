"""A count sketch of the features: a few signed sums of them, which keep their distances."""

from dataclasses import replace
from functools import lru_cache

import numpy as np
import torch
from torch.nn.functional import pad

from .._runtime.device import empty, to_tensor
from .._runtime.memory import HOST
from .._runtime.products import Block
from ..design._feature_matrix import FeatureMatrix, Rows, float64_bands

# Twice as many sums tell new classes no better, and would take four times the room.
WIDTH = 256


@lru_cache(maxsize=4)
def signs(n_columns: int) -> np.ndarray:
    """They are not stored, so this draw is part of the saved format."""
    return 2.0 * np.random.RandomState(0).randint(2, size=n_columns) - 1


def folded(signed: torch.Tensor, first_column: int, width: int) -> torch.Tensor:
    """Column `j` of the whole matrix is added to sum `j % width`."""
    margins = first_column % width, -(first_column + signed.shape[1]) % width
    return pad(signed, margins).unflatten(1, (-1, width)).sum(dim=1)


class Sketch:
    """Collects the sums of the rows that its `features` are read at, whatever they are read for."""

    def __init__(self, features: FeatureMatrix) -> None:
        device, self.width = features.device, min(WIDTH, features.n_columns)
        self.signs = to_tensor(signs(features.n_columns), device, np.float64)
        # Rows that are never read take no memory on the host.
        self.sums = empty((len(features), self.width), device, np.float64)
        self.n_added = np.zeros(len(features), int)
        self.origin = self.sums.new_zeros(1, self.width)
        if features.origin is not None:
            origin = to_tensor(features.origin[None], device, np.float64)
            self.origin = folded(origin * self.signs, 0, self.width)
        self._features = features

    @property
    def features(self) -> FeatureMatrix:
        return replace(self._features, on_read=self._add)

    @property
    def is_read(self) -> np.ndarray:
        return self.n_added == len(self.signs)

    def of(self, rows: np.ndarray) -> torch.Tensor:
        """The sums (rows, width) on the host. Rows that nothing has read are read now."""
        for _ in self.features.passes(rows[~self.is_read[rows]]):
            pass
        return self.sums[rows].to(HOST)

    def _add(self, rows: Rows, columns: slice, block: Block) -> None:
        # Two reads of a row may take turns, as those of a kernel's two sides do.
        n_added = self.n_added[rows]
        is_due = n_added == columns.start if columns.start else n_added < len(self.signs)
        if not is_due.any():
            return
        own, bands = self.signs[columns], float64_bands(block)
        sums = torch.cat([folded(values * own, columns.start, self.width) for _, values in bands])
        if not is_due.all():
            rows, sums = np.arange(len(self.sums))[rows][is_due], sums[np.flatnonzero(is_due)]
        self.sums[rows] = sums + (self.sums[rows] if columns.start else self.origin)
        self.n_added[rows] = columns.stop
