"""Choosing flow times on held-out rows."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from .._runtime.memory import TILE_VALUES
from .._runtime.progress import Verbose, progress
from ..training._copies import copies_in_gram
from ..training._set import HeldOut, TrainingSet
from ..training._splits import Split
from ._batch_flow import FlowTime, Path, as_flow_time
from ._batches import BatchSolver
from ._column_flow import Factor
from ._problem import Gram, Problem
from ._rounds import Schedule

_TIMES_PER_DECADE = 6
_COARSE_STEP = 4
_NEGLIGIBLE_SCORE = 1e-9
_MOST_PILOT_ROWS, _MOST_CALIBRATION_ROWS = 2000, 500
# An automatic flow time aims at the best model in this many rounds. Fewer would overshoot it.
_PLANNED_ROUNDS = 8
# As a share of the time that reaches the rounding noise, which only eigendecompositions leave out.
_LONGEST_FLOAT32_ROUND = 0.15

# The Gram matrix of all the rows, from steps that have not seen a split's held-out labels.
GramFor = Callable[[Split], Gram]


class Search(NamedTuple):
    """Ascending times, their held-out scores (times, tasks), and some held-out rows' paths.

    With nothing to score, there is one default time.
    """

    times: np.ndarray
    scores: np.ndarray
    paths: list[tuple[np.ndarray, Path]]

    def held_out(self, time: FlowTime) -> HeldOut | None:
        times = np.atleast_1d(time)
        return HeldOut.join((rows, at.at(at.values.new_tensor(times))) for rows, at in self.paths)


def search_times(
    gram: Gram, gram_for: GramFor, problem: Problem, splits: Sequence[Split], verbose: Verbose
) -> Search:
    n_rows, n_outputs = problem.targets.shape
    no_scores = np.empty((0, problem.n_tasks))
    whole = problem.flow(gram, np.arange(n_rows))
    # Times are measured against the kernel's own scale, so the scale of the features has no effect.
    trace, noise = float(whole.trace), float(whole.noise)
    del whole
    if trace <= noise:
        return Search(np.ones(1), no_scores, [])
    if not splits:
        return Search(np.array([2 * n_rows / trace]), no_scores, [])

    # From a flow that has barely started to one that has ended for every true eigenvalue.
    n_times = math.ceil(_TIMES_PER_DECADE * math.log10(10 * trace / noise))
    times = [0.1 / trace * 10 ** (index / _TIMES_PER_DECADE) for index in range(n_times)]
    moments = problem.targets.new_zeros(n_times, 3, n_outputs)
    group_size = max(1, TILE_VALUES // problem.targets.numel())
    groups = moments.new_tensor(times)[:, None].split(group_size)
    paths: list[tuple[np.ndarray, Path]] = []
    for split in progress(splits, "Choosing the flow time", verbose):
        flow, cross = _flow_and_cross(gram_for(split), problem, split)
        path = flow.path(cross, problem.targets[split[0]])
        for sums, group in zip(moments.split(group_size), groups, strict=True):
            sums += problem.moments(path.at(group), split)
        if sum(len(rows) for rows, _ in paths) < n_rows:
            paths.append((split[1], path))

    scores = problem.score(moments)
    # Once the flow has ended, a longer time only brings it nearer to the rounding noise.
    moves = np.abs(np.diff(scores, axis=0, prepend=np.inf)) >= _NEGLIGIBLE_SCORE
    scores[moves[::-1].cumsum(axis=0)[::-1] == 0] = -np.inf
    return Search(np.array(times), scores, paths)


def predict_held_out(
    gram_for: GramFor, problem: Problem, splits: Sequence[Split], time: FlowTime
) -> HeldOut | None:
    """For a flow time that no search has tried."""

    def predict(split: Split) -> torch.Tensor:
        flow, cross = _flow_and_cross(gram_for(split), problem, split)
        return flow.predict(cross, problem.targets[split[0]], time)

    return HeldOut.join((split[1], predict(split)) for split in splits)


def predict_held_out_by_one_batch(
    solver: BatchSolver, schedule: Schedule, data: TrainingSet
) -> HeldOut | None:
    """For rounds without validation, approximated by one batch at their total flow time.

    Copies are sought among that batch's rows alone, so the cost does not grow with the data.
    """
    rows, splits = _one_batch_of(data.splits, schedule, _MOST_CALIBRATION_ROWS)
    gram = solver.gram(rows)
    # So few columns cannot memorise a batch.
    if not isinstance(gram, Factor):
        batch = data.subset(rows, splits).with_copies(partial(copies_in_gram, gram))
        splits = batch.leak_free_splits()
    n_flows = _share_per_round(schedule) * schedule.max_iter
    total = as_flow_time(np.multiply(schedule.flow_time, n_flows))
    found = predict_held_out(lambda _: gram, solver.problem.subset(rows), splits, total)
    return found and found._replace(rows=rows[found.rows])


def planned_rounds(max_iter: int, stops_early: bool) -> int:
    return min(max_iter, _PLANNED_ROUNDS) if stops_early else max_iter


def time_per_round(
    solver: BatchSolver, schedule: Schedule, splits: Sequence[Split], n_rounds: int
) -> FlowTime:
    """Find each task's best time for one batch, and spread it over `n_rounds` rounds."""
    rows, pilots = _one_batch_of(splits, schedule, _MOST_PILOT_ROWS)
    gram, problem = solver.gram(rows), solver.problem.subset(rows)
    times, scores, _ = search_times(gram, lambda _: gram, problem, pilots, schedule.verbose)
    longest = np.inf
    if len(scores):
        if not isinstance(gram, Factor) and gram.dtype == torch.float32:
            longest = _LONGEST_FLOAT32_ROUND * times[-1]
        # Each distinct time costs a solve, so tasks share one within a factor of 2.2 of their best.
        best = scores.argmax(axis=0)
        middle = np.sort(best)[len(best) // 2]
        coarse = middle + _COARSE_STEP * np.rint((best - middle) / _COARSE_STEP).astype(int)
        times = times[coarse.clip(0, len(times) - 1)]
    return as_flow_time(np.minimum(times / (_share_per_round(schedule) * n_rounds), longest))


def _share_per_round(schedule: Schedule) -> float:
    """A round gives a row, on average, this share of one batch's flow."""
    return schedule.learning_rate * schedule.batch_size / schedule.n_rows


def _one_batch_of(
    splits: Sequence[Split], schedule: Schedule, most_held_out: int
) -> tuple[np.ndarray, Sequence[Split]]:
    """Some rows, and the splits cut down to them, so that each trains on one batch."""
    # Taken in one random order, the batches of different splits share most of their rows.
    order = np.random.RandomState(schedule.seed).permutation(schedule.n_rows)
    in_order = ([order[np.isin(order, part)] for part in split] for split in splits)
    pilots = [(train[: schedule.batch_size], held[:most_held_out]) for train, held in in_order]
    rows = np.unique(np.concatenate([*chain(*pilots)] or [order[: schedule.batch_size]]))
    return rows, [(rows.searchsorted(train), rows.searchsorted(held)) for train, held in pilots]


def _flow_and_cross(gram: Gram, problem: Problem, split: Split) -> tuple[Any, torch.Tensor]:
    """The flow of the training part, and what it needs to predict the held-out part."""
    train, held_out = split
    if isinstance(gram, Factor):
        return problem.flow(Factor(gram.features[train]), train), gram.features[held_out]
    return problem.flow(gram[train[:, None], train], train), gram[held_out[:, None], train].double()
