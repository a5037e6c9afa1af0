"""What is to be learned, and how predictions of held-out rows are scored."""

from typing import Any, NamedTuple

import numpy as np
import torch

from .._runtime.device import to_numpy, to_tensor
from ..training._set import TrainingSet
from ..training._splits import Split
from ._batch_flow import BatchFlow
from ._column_flow import ColumnFlow, Factor

Gram = torch.Tensor | Factor

# Too confident a classifier still picks the right class, so its outputs may be shrunk this far
# before they are scored. That follows accuracy much more closely than the plain squared error.
MOST_SHRINKAGE = 0.5
# Accuracy still rises a little after that score has peaked, so near ties go to the longer flow.
_NEAR_TIE = 0.002


class Problem(NamedTuple):
    """Targets of shape (rows, outputs) and a weight per row, in float64.

    A task is what gets its own flow time and rounds: each target, or all the classes together.
    It `is_coarse` if float32 will do for its solves.
    """

    targets: torch.Tensor
    weights: torch.Tensor
    fit_intercept: bool
    is_classification: bool
    is_coarse: bool = False

    @classmethod
    def of(cls, data: TrainingSet, device: torch.device, fit_intercept: bool = True) -> "Problem":
        targets, weights = (to_tensor(a, device, np.float64) for a in (data.targets, data.weights))
        return cls(targets, weights, fit_intercept, data.is_classification)

    @property
    def n_tasks(self) -> int:
        return 1 if self.is_classification else self.targets.shape[1]

    def subset(self, rows: np.ndarray) -> "Problem":
        return self._replace(targets=self.targets[rows], weights=self.weights[rows])

    def to(self, device: torch.device) -> "Problem":
        return self._replace(targets=self.targets.to(device), weights=self.weights.to(device))

    def flow(self, gram: Gram, rows: np.ndarray) -> Any:
        if isinstance(gram, Factor):
            return ColumnFlow(gram.features, self.weights[rows], self.fit_intercept)
        return BatchFlow(gram, self.weights[rows], self.fit_intercept, self.is_coarse)

    def baseline(self, rows: np.ndarray) -> torch.Tensor:
        """The constant model of `rows`: their weighted mean, or zero without an intercept."""
        mean = self.weights[rows] @ self.targets[rows] / self.weights[rows].sum()
        return mean.nan_to_num() * self.fit_intercept

    def moments(self, predictions: torch.Tensor, split: Split) -> torch.Tensor:
        """Sums (..., 3, outputs) for `score`, which can be added up over several splits."""
        train, held_out = split
        baseline = self.baseline(train)
        # The squares must neither overflow nor underflow.
        unit = self.targets.abs().amax(dim=0).clamp(min=torch.finfo(torch.float64).tiny)
        actual = (self.targets[held_out] - baseline) / unit
        predicted = (predictions - baseline) / unit
        squares = (actual * actual).expand_as(predicted)
        products = torch.stack([squares, actual * predicted, predicted * predicted], dim=-3)
        return self.weights[held_out] @ products

    def score(self, moments: torch.Tensor) -> np.ndarray:
        """R^2 against the training mean, (..., tasks): of each target, or pooled over classes."""
        if self.is_classification:
            moments = moments.sum(dim=-1, keepdim=True)
        actual, cross, predicted = moments.unbind(-2)
        scale = torch.ones_like(cross)
        if self.is_classification:
            scale = (cross / predicted).nan_to_num().clamp(MOST_SHRINKAGE, 1)
        explained = (2 * scale * cross - scale**2 * predicted) / actual
        return to_numpy(torch.where(actual > 0, explained, 0))

    def choose(self, scores: np.ndarray) -> np.ndarray:
        """For each task, the index of the best model. `scores` are in order of flow time."""
        good_enough = scores >= scores.max(axis=0) - _NEAR_TIE * self.is_classification
        return len(scores) - 1 - good_enough[::-1].argmax(axis=0)
