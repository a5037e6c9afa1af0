"""Ridge regression's leave-one-out score in closed form: a quick measure of a kernel."""

import numpy as np
import torch

from ._problem import Problem

# As shares of the kernel's mean diagonal.
_RIDGES = (3.0, 1.0, 0.3, 0.1, 0.03, 0.01)


class LeaveOut:
    """Leaves each set of related rows out in turn."""

    def __init__(self, problem: Problem, sets: np.ndarray) -> None:
        self.problem = problem
        rows, sizes = np.argsort(sets, kind="stable"), np.bincount(sets)
        # Sets of one size are solved together.
        self.blocks = [rows[sizes[sets[rows]] == n].reshape(-1, n) for n in np.unique(sizes)]

    def score(self, gram: torch.Tensor) -> float:
        """The held-out R^2 at the best ridge, as `Problem.score` counts it."""
        rows, scores = np.arange(len(gram)), []
        for ridge in _RIDGES:
            moments = self.problem.moments(self.predict(gram, ridge), (rows, rows))
            scores.append(self.problem.score(moments))
            if len(scores) > 1 and (scores[-1] < scores[-2]).all():
                break
        return float(np.max(scores, axis=0).mean())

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
