"""Ridge regression's leave-one-out score in closed form: a quick measure of a kernel."""

from typing import Any, NamedTuple, Self

import numpy as np
import torch

from .._runtime.device import to_numpy
from ..training._copies import row_ids
from ..training._set import TrainingSet
from ._problem import MOST_SHRINKAGE, Problem

# As shares of the kernel's mean diagonal.
_RIDGES = (3.0, 1.0, 0.3, 0.1, 0.03, 0.01, 0.003)
# One class of many is given up if it loses this share of its R^2, held between two margins.
_CLASS_SHARE, _CLASS_MARGINS = 0.15, (0.04, 0.1)


class Errors(NamedTuple):
    """The held-out R^2, and its parts (rows, outputs): weighted squared errors, and their `null`.

    `null` is each output's sum of those for a constant. Rows that say nothing are zero.
    """

    score: float
    squares: np.ndarray
    null: np.ndarray
    is_classification: bool

    def beats(self, other: Self, margin: float, standard_errors: int = 1) -> bool:
        """Whether the R^2 is higher by `margin` and by so many standard errors of the gap."""
        scale = self.null.sum() if self.is_classification else self.null * len(self.null)
        gains = ((other.squares - self.squares) / np.where(scale > 0, scale, np.inf)).sum(axis=1)
        return bool(gains.sum() > margin + standard_errors * gains.std() * np.sqrt(len(gains)))

    def gives_up_an_output(self, other: Self, margin: Any) -> bool:
        """Whether any one class, label or target is clearly worse off, whatever the mean does."""
        losses = self._losses(other)
        if self.is_classification:
            scores = 1 - other.squares.sum(axis=0) / np.where(self.null > 0, self.null, np.inf)
            margin = np.clip(_CLASS_SHARE * scores, *_CLASS_MARGINS)
        noise = losses.std(axis=0) * np.sqrt(len(losses))
        return bool(np.any(losses.sum(axis=0) > noise + np.maximum(margin, noise)))

    def worst_change(self, other: Self) -> float:
        return -float(self._losses(other).sum(axis=0).max())

    def _losses(self, other: Self) -> np.ndarray:
        return (self.squares - other.squares) / np.where(self.null > 0, self.null, np.inf)


class LeaveOut:
    """Leaves each set of related rows out in turn. `counts` marks the rows that are evidence."""

    def __init__(
        self, problem: Problem, sets: np.ndarray, counts: np.ndarray | bool = True
    ) -> None:
        self.problem, self.counts = problem, np.broadcast_to(counts, len(sets))
        rows, sizes = np.argsort(sets, kind="stable"), np.bincount(sets)
        # Sets of one size are solved together.
        self.blocks = [rows[sizes[sets[rows]] == n].reshape(-1, n) for n in np.unique(sizes)]

    @classmethod
    def of(cls, data: TrainingSet, device: torch.device) -> Self:
        """A class of one set cannot be predicted. Where most are so, the rest speak for nobody."""
        sets, counts = data.related_rows(), np.ones(len(data), bool)
        if data.stratifies:
            classes = row_ids(data.y)
            has_several = np.bincount(np.unique([classes, sets], axis=1)[0]) > 1
            counts = has_several[classes] & (has_several.mean() > 1 / 2)
        return cls(Problem.of(data, device), sets, counts)

    def errors(self, gram: torch.Tensor) -> Errors:
        """At each task's best ridge, and with the shrinkage by which `Problem.score` counts."""
        problem, rows, scores, tried = self.problem, np.arange(len(gram)), [], []
        for ridge in _RIDGES:
            tried.append(self.predict(gram, ridge))
            scores.append(problem.score(problem.moments(tried[-1], (rows, rows))))
            if len(scores) > 1 and (scores[-1] < scores[-2]).all():
                break
        best = np.take_along_axis(
            to_numpy(torch.stack(tried)), np.argmax(scores, 0)[None, None], 0
        )[0]
        targets, centre = to_numpy(problem.targets), to_numpy(problem.baseline(rows))
        unit = np.abs(targets).max(axis=0).clip(min=np.finfo(float).tiny)
        roots = np.sqrt(to_numpy(problem.weights / problem.weights.max()) * self.counts)[:, None]
        actual, predicted = (roots * (at - centre) / unit for at in (targets, best))
        if problem.is_classification:
            slope = np.vdot(actual, predicted) / (np.vdot(predicted, predicted) or 1)
            predicted *= np.clip(slope, MOST_SHRINKAGE, 1)
        parts = np.square(actual - predicted), np.square(actual).sum(axis=0)
        return Errors(float(np.max(scores, axis=0).mean()), *parts, problem.is_classification)

    def predict(self, gram: torch.Tensor, ridge: float) -> torch.Tensor:
        """For each row, what a model of the other sets predicts."""
        targets, weights = self.problem.targets, self.problem.weights
        # The added constant stands for the intercept.
        matrix = gram / gram.diagonal().mean().clamp(min=torch.finfo(gram.dtype).tiny) + 1
        matrix.diagonal().add_(ridge / (weights / weights.mean()).clamp(min=1e-6))
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(matrix)).double()
        alpha = inverse @ (targets - self.problem.baseline(np.arange(len(gram))))
        predictions = targets.clone()
        for rows in self.blocks:
            block = inverse[rows[:, :, None], rows[:, None]]
            predictions[rows] -= torch.linalg.solve(block, alpha[rows])
        return predictions
