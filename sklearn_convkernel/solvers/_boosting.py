"""The two ways to learn: one solve of all the rows, or rounds of batches."""

import math
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from .._runtime.checkpoint import fingerprint
from .._runtime.device import to_numpy
from .._runtime.memory import HOST, require_memory
from .._runtime.progress import progress
from ..training._copies import copies_in_gram
from ..training._set import HeldOut, TrainingSet
from ..training._splits import enough_splits
from ._batch_flow import FlowTime, as_flow_time
from ._batches import BatchSolver
from ._column_flow import Factor
from ._copy_search import copies_in_space
from ._early_stopping import best_rounds
from ._flow_time import (
    GramFor,
    planned_rounds,
    predict_held_out,
    predict_held_out_by_one_batch,
    search_times,
    time_per_round,
)
from ._journal import Journal, checkpointed
from ._rounds import Schedule, first_state, rounds

# The model after each round: coefficients (rows or features, rounds, outputs), and intercepts.
Rounds = tuple[np.ndarray, np.ndarray]


class Tuning(NamedTuple):
    """What the held-out rows have settled. `data` knows the copies that were found on the way."""

    data: TrainingSet
    flow_time: FlowTime
    n_rounds: np.ndarray | int
    scores: np.ndarray
    held_out: HeldOut | None


def solve_once(
    solver: BatchSolver, schedule: Schedule, data: TrainingSet, gram_for: GramFor | None
) -> tuple[Tuning, Rounds]:
    """`gram_for` is needed if the solver's own Gram matrix has seen the held-out labels."""
    problem, rows, time = solver.problem, np.arange(len(data)), schedule.flow_time
    gram, scores = solver.gram(rows), np.empty(0)
    find = partial(copies_in_space, solver, data.seed)
    if data.splits:
        data = data.with_copies(find if isinstance(gram, Factor) else partial(copies_in_gram, gram))
    splits, gram_for = data.leak_free_splits(), gram_for or (lambda _: gram)
    used = splits if time is None else enough_splits(splits)
    if time is not None:
        held_out = predict_held_out(gram_for, problem, used, time)
    else:
        search = search_times(gram, gram_for, problem, splits, schedule.verbose)
        times, table, _ = search
        if len(table):
            chosen = problem.choose(table)
            times, scores = times[chosen], np.take_along_axis(table, chosen[None], 0).mean(1)
        held_out = search.held_out(time := as_flow_time(times))
    if held_out and len(used) == len(splits) and (rest := data.split_off(held_out.rows)):
        more: Any = predict_held_out(gram_for, problem, [rest], time)
        held_out = HeldOut(*map(np.concatenate, zip(held_out[:2], more[:2], strict=True)))
        held_out = held_out._replace(unfair_rows=more.rows)
    alpha, intercept = map(to_numpy, problem.flow(gram, rows).solve(problem.targets, time))
    return Tuning(data, time, 1, scores, held_out), (alpha[:, None], intercept[None])


def tune(solver: BatchSolver, schedule: Schedule, data: TrainingSet, journal: Journal) -> Tuning:
    """Settle the flow time of the rounds, if it is None, and their number."""
    data = replace(data, splits=enough_splits(data.splits))
    on_splits = f" on {[fingerprint(part) for part in chain(*data.splits)]}"
    if data.splits and schedule.needs_splits:
        data = data.with_copies(partial(copies_in_space, solver, data.seed))
    splits, time = data.leak_free_splits(), schedule.flow_time
    stops_early = schedule.early_stopping and bool(splits)
    if time is None:
        n_planned = planned_rounds(schedule.max_iter, stops_early)
        is_as_begun = n_planned == planned_rounds(journal.first_max_iter, stops_early)
        entry = f"flow time{on_splits}" + ("" if is_as_begun else f" for {n_planned} rounds")
        saved = journal.load(entry)
        time = saved[0] if saved else time_per_round(solver, schedule, splits, n_planned)
        journal.save(entry, [time := as_flow_time(time)])
    schedule, n_left = replace(schedule, flow_time=time), schedule.max_iter - schedule.n_earlier
    if stops_early and n_left:
        after = f" after {schedule.n_earlier}" * bool(schedule.n_earlier)
        section = journal.section(f" at {time}{on_splits}{after}")
        return Tuning(data, time, *best_rounds(solver, schedule, splits, section))
    held_out = None
    if data.splits and not schedule.n_earlier:
        held_out = predict_held_out_by_one_batch(solver, schedule, data)
    return Tuning(data, time, n_left, np.empty(0), held_out)


def boost(
    solver: BatchSolver,
    schedule: Schedule,
    tuning: Tuning,
    dtype: np.dtype | None,
    journal: Journal,
) -> Rounds:
    """Learn from all the rows: dual coefficients or, given their `dtype`, the space's own."""
    schedule, rows = replace(schedule, flow_time=tuning.flow_time), np.arange(schedule.n_rows)
    n_new = np.broadcast_to(tuning.n_rounds, solver.problem.targets.shape[1])
    n_rounds = int(n_new.max())
    shape = len(rows) if dtype is None else solver.space.n_coefficients, n_rounds, len(n_new)
    what = f"The models of {n_rounds:,} rounds"
    require_memory(np.dtype(dtype).itemsize * math.prod(shape), HOST, what, "Lower max_iter.")
    path, intercepts = np.empty(shape, dtype), np.empty(shape[1:])
    with progress(None, "Boosting", schedule.verbose, n_rounds * schedule.n_batches) as bar:
        run = partial(rounds, solver, schedule, rows, advance=bar.update)
        section = journal.section(f" at {tuning.flow_time}")
        states = checkpointed(run, first_state(solver, schedule, rows), section)
        for index, (model, _) in enumerate(islice(states, n_rounds)):
            bar.n = max(bar.n, (index + 1) * schedule.n_batches)
            path[:, index] = to_numpy(model.alpha if dtype is None else model.coefficients)
            intercepts[index] = to_numpy(model.intercept)
    for output, last in enumerate(n_new):
        path[:, last:, output] = path[:, last - 1, output, None] if last else 0
        intercepts[last:, output] = intercepts[last - 1, output] if last else 0
    return path, intercepts
