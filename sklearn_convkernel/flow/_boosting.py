"""Boosting the flow over random batches of rows, with early stopping."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch

from .._common.device import to_numpy
from .._common.memory import HOST, gpu_tile_bytes, require_memory, spans
from .._common.progress import Verbose, progress
from ._batch_flow import solve_together
from ._flow_time import score_flow_times
from ._problem import Problem, Split
from ._spaces import Space

# Stop after this many rounds in which the held-out score has not gained this much.
_PATIENCE = 5
_LEAST_GAIN = 1e-4
# An automatic flow time aims at the best model in this many rounds. Fewer would overshoot it.
_PLANNED_ROUNDS = 8
_ENOUGH_HELD_OUT_ROWS = 500
_MOST_SPLITS = 10
_MOST_PILOT_ROWS = 2000


class Solution(NamedTuple):
    """The model after each round: alphas (rows, rounds, outputs), intercepts (rounds, outputs)."""

    alphas: np.ndarray
    intercepts: np.ndarray
    flow_time: float
    validation_scores: list[float]


class _Round(NamedTuple):
    alpha: torch.Tensor
    coefficients: torch.Tensor
    intercept: torch.Tensor


def plan_batches(n_rows: int, batch_size: int, coverage: float) -> tuple[int, int]:
    """The number of batches in a round, and their size."""
    if n_rows <= batch_size:
        return 1, n_rows
    count = max(2, math.floor(coverage * n_rows / batch_size) + 1)
    return count, min(batch_size, n_rows // count)


@dataclass(frozen=True)
class Booster:
    """Fits `problem` in `space`, in rounds of `n_batches` batches of `batch_size` rows."""

    space: Space
    problem: Problem
    n_batches: int
    batch_size: int
    learning_rate: float
    max_iter: int
    early_stopping: bool
    seed: int
    verbose: Verbose

    def fit(self, flow_time: float | None, splits: Sequence[Split]) -> Solution:
        """Settle the time, if None, and the rounds on `splits`; then learn from all the rows."""
        rows = np.arange(len(self.problem.targets))
        if self.n_batches == 1:
            return self._solve_once(rows, flow_time, splits)
        splits = _enough_splits(splits)
        if flow_time is None:
            flow_time = self._time_per_round(rows, splits)
        n_rounds, scores = self.max_iter, []
        if self.early_stopping and splits:
            scores = self._validate(splits, flow_time)
            n_rounds = self.problem.choose(scores) + 1
        shape = len(rows), n_rounds, self.problem.targets.shape[1]
        require_memory(
            8 * math.prod(shape), HOST, f"The models of {n_rounds:,} rounds", "Lower max_iter."
        )
        alphas, intercepts = np.empty(shape), np.empty(shape[1:])
        with progress(None, "Boosting", self.verbose, n_rounds * self.n_batches) as bar:
            for done, model in enumerate(islice(self._rounds(rows, flow_time, bar), n_rounds)):
                alphas[:, done], intercepts[done] = to_numpy(model.alpha), to_numpy(model.intercept)
        return Solution(alphas, intercepts, flow_time, scores)

    def _solve_once(
        self, rows: np.ndarray, flow_time: float | None, splits: Sequence[Split]
    ) -> Solution:
        gram = self.space.gram(rows)
        scores: list[float] = []
        if flow_time is None:
            times, scores = score_flow_times(gram, self.problem, splits, self.verbose)
            chosen = self.problem.choose(scores)
            flow_time, scores = times[chosen], scores[chosen : chosen + 1]
        alpha, intercept = self.problem.flow(gram, rows).solve(self.problem.targets, flow_time)
        return Solution(to_numpy(alpha)[:, None], to_numpy(intercept)[None], flow_time, scores)

    def _time_per_round(self, rows: np.ndarray, splits: Sequence[Split]) -> float:
        """Find the best time for one batch, and spread it over the rounds."""
        # Taken in one random order, the batches of different splits share most of their rows.
        order = np.random.RandomState(self.seed).permutation(rows)
        pilots = [
            (
                order[np.isin(order, train)][: self.batch_size],
                order[np.isin(order, held_out)][:_MOST_PILOT_ROWS],
            )
            for train, held_out in splits
        ]
        used = np.unique(np.concatenate([*chain(*pilots)] or [order[: self.batch_size]]))
        times, scores = score_flow_times(
            self.space.gram(used),
            self.problem.subset(used),
            [(used.searchsorted(train), used.searchsorted(held_out)) for train, held_out in pilots],
            self.verbose,
        )
        stops_early = self.early_stopping and splits
        n_rounds = min(self.max_iter, _PLANNED_ROUNDS) if stops_early else self.max_iter
        # A round gives a row, on average, this share of one batch's flow.
        share = self.learning_rate * self.batch_size / len(rows)
        return times[np.argmax(scores) if scores else 0] / (share * n_rounds)

    def _validate(self, splits: Sequence[Split], flow_time: float) -> list[float]:
        def held_out_moments(split: Split, bar: Any) -> Iterator[torch.Tensor]:
            train, held_out = split
            for model in self._rounds(train, flow_time, bar):
                predictions = self.space.outputs(held_out, model.coefficients) + model.intercept
                yield self.problem.moments(predictions, split)

        scores: list[float] = []
        most_solves = self.max_iter * self.n_batches * len(splits)
        with progress(None, "Finding the best round", self.verbose, most_solves) as bar:
            in_step = zip(*(held_out_moments(split, bar) for split in splits), strict=True)
            for moments in islice(in_step, self.max_iter):
                scores.append(self.problem.score(torch.stack(moments).sum(dim=0)))
                earlier, recent = scores[:-_PATIENCE], scores[-_PATIENCE:]
                if earlier and max(recent) < max(earlier) + _LEAST_GAIN:
                    break
        return scores

    def _rounds(self, rows: np.ndarray, flow_time: float, bar: Any) -> Iterator[_Round]:
        """The model of `rows` after each round, without end."""
        targets = self.problem.targets
        # On a part of the rows the batches shrink with it, so that a round gets just as far.
        size = max(1, self.batch_size * len(rows) // len(targets))
        n_batches = min(self.n_batches, len(rows))
        rate = self.learning_rate / n_batches
        random = np.random.RandomState(self.seed)
        visits = np.zeros(len(rows))
        model = _Round(
            torch.zeros_like(targets),
            targets.new_zeros(self.space.n_coefficients, targets.shape[1]),
            self.problem.baseline(rows),
        )
        while True:
            places = _least_visited(visits, n_batches * size, random)
            visits[places] += 1
            drawn = rows[places]
            step, intercept = torch.zeros_like(targets), model.intercept
            batches = np.sort(drawn.reshape(n_batches, size))
            for batch, (alpha, offset) in zip(
                batches, self._solve(batches, model, flow_time), strict=True
            ):
                step[batch] = rate * alpha
                intercept = intercept + rate * offset
                bar.update()
            coefficients = model.coefficients + self.space.lift(np.sort(drawn), step)
            model = _Round(model.alpha + step, coefficients, intercept)
            yield model

    def _solve(
        self, batches: np.ndarray, model: _Round, flow_time: float
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each batch's coefficients and intercepts for the residuals of `model`."""
        device = self.problem.targets.device
        # A batch's matrix is held about four times, in float64.
        together = (
            1 if device.type == "cpu" else gpu_tile_bytes(device) // (32 * len(batches[0]) ** 2)
        )
        for part in spans(len(batches), together):
            flows, residuals = [], []
            for batch in batches[part]:
                gram, outputs = self.space.gram_and_outputs(batch, model.coefficients)
                flows.append(self.problem.flow(gram, batch))
                residuals.append(self.problem.targets[batch] - outputs - model.intercept)
            yield from solve_together(flows, residuals, flow_time)


def _enough_splits(splits: Sequence[Split]) -> Sequence[Split]:
    """Each split costs a fit, so take only as many as a steady score needs.

    They are taken from the end, where a splitter for time series has its longest training part.
    """
    for count in range(1, _MOST_SPLITS):
        if sum(len(held_out) for _, held_out in splits[-count:]) >= _ENOUGH_HELD_OUT_ROWS:
            return splits[-count:]
    return splits[-_MOST_SPLITS:]


def _least_visited(visits: np.ndarray, count: int, random: np.random.RandomState) -> np.ndarray:
    """A random draw, in random order, that takes first the rows that earlier rounds left out.

    Independent draws would give some rows more rounds than others, which only adds noise.
    """
    return random.permutation(np.argsort(visits + random.rand(len(visits)))[:count])
