"""The thesis's boosting: each round solves random batches for the residuals and adds their mean."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from .._runtime.device import to_tensor
from .._runtime.progress import Verbose
from ._batches import BatchSolver, Model


class State(NamedTuple):
    model: Model
    n_rounds: int


@dataclass(frozen=True)
class Schedule:
    """Rounds of `n_batches` disjoint batches of `batch_size` out of `n_rows` rows.

    The first `n_earlier` of the `max_iter` rounds are those of a model that is being continued.
    A `flow_time` of None is yet to be chosen.
    """

    n_rows: int
    n_batches: int
    batch_size: int
    learning_rate: float
    max_iter: int
    early_stopping: bool
    flow_time: Any
    verbose: Verbose
    augments: bool = False
    seed: int = 0
    n_earlier: int = 0

    @property
    def has_rounds(self) -> bool:
        return self.n_batches > 1 or self.augments or self.n_earlier > 0

    @property
    def needs_splits(self) -> bool:
        return self.flow_time is None or (self.early_stopping and self.has_rounds)

    def draws(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Each round's batches of `rows`. The least visited rows go first, which lowers noise."""
        # On a part of the rows the batches shrink with it, so that a round gets just as far.
        size = max(1, self.batch_size * len(rows) // self.n_rows)
        n_batches = min(self.n_batches, len(rows))
        random, visits = np.random.RandomState(self.seed), np.zeros(len(rows))
        while True:
            order = np.argsort(visits + random.rand(len(visits)))
            places = random.permutation(order[: n_batches * size])
            visits[places] += 1
            yield np.sort(rows[places].reshape(n_batches, size))


def plan_batches(n_rows: int, batch_size: int, coverage: float) -> tuple[int, int]:
    """The number of batches in a round, and their size."""
    if n_rows <= batch_size:
        return 1, n_rows
    count = max(2, math.floor(coverage * n_rows / batch_size) + 1)
    return count, min(batch_size, n_rows // count)


def first_state(solver: BatchSolver, schedule: Schedule, rows: np.ndarray) -> State:
    """The constant model of `rows`; or zero, where the targets are an earlier model's residuals."""
    targets = solver.problem.targets
    coefficients = targets.new_zeros(solver.space.n_coefficients, targets.shape[1])
    intercept = solver.problem.baseline(rows) * (schedule.n_earlier == 0)
    return State(Model(torch.zeros_like(targets), coefficients, intercept), schedule.n_earlier)


def rounds(
    solver: BatchSolver, schedule: Schedule, rows: np.ndarray, start: State, advance: Callable
) -> Iterator[State]:
    """The model of `rows` after each round from `start` on. `advance` is called for each batch."""
    model, n_done = start
    draws = islice(schedule.draws(rows), n_done, schedule.max_iter)
    for index, batches in enumerate(draws, n_done):
        rate = schedule.learning_rate / len(batches)
        alpha, coefficients, intercept = (part.clone() for part in model)
        changes = solver.solve(batches, model, schedule.flow_time, index)
        for batch, change in zip(to_tensor(batches, alpha.device, np.int64), changes, strict=True):
            alpha.index_add_(0, batch, change.alpha, alpha=rate)
            coefficients.add_(change.coefficients, alpha=rate)
            intercept.add_(change.intercept, alpha=rate)
            advance()
        model = Model(alpha, coefficients, intercept)
        yield State(model, index + 1)
