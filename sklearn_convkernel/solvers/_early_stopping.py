"""Finding the best round: the rounds run on a part of the rows, and are scored on the rest."""

from collections.abc import Sequence

import numpy as np
import torch

from .._runtime.device import to_numpy
from .._runtime.progress import progress
from ..training._set import HeldOut
from ..training._splits import Split
from ._batches import BatchSolver
from ._journal import Journal, models_from
from ._rounds import Schedule, State, first_state, rounds

# Stop after this many rounds in which the held-out score has not gained this much.
_PATIENCE = 5
_LEAST_GAIN = 1e-4
# Predictions are kept for every round, of at most this many held-out rows.
_MOST_KEPT_ROWS = 4000


def best_rounds(
    solver: BatchSolver, schedule: Schedule, splits: Sequence[Split], journal: Journal
) -> tuple[np.ndarray, np.ndarray, HeldOut]:
    """Run the rounds on all the splits side by side, until no task gains any more.

    Returns each task's best number of rounds, the score after each round, and the best outputs.
    """
    known = torch.zeros_like(solver.problem.targets) if solver.known is None else solver.known
    problem = solver.problem._replace(targets=solver.problem.targets + known)
    held_rows = np.concatenate([held_out for _, held_out in splits])
    kept = slice(None, None, -(-len(held_rows) // _MOST_KEPT_ROWS))

    def predict(states: Sequence[State]) -> list[torch.Tensor]:
        pairs = zip(splits, states, strict=True)
        return [known[held] + solver.predict(held, state.model) for (_, held), state in pairs]

    # Two entries take turns, so that one is whole whenever the process is killed.
    scores: list[np.ndarray] = []
    states = [first_state(solver, schedule, train) for train, _ in splits]
    for saved in (journal.load(f"validation {turn}") for turn in range(2)):
        models = models_from(saved[1:], problem.targets.device) if saved else []
        if saved and len(saved[0]) > len(scores) and len(models) == len(splits):
            scores = [np.broadcast_to(row, problem.n_tasks) for row in saved[0]]
            states = [State(model, schedule.n_earlier + len(scores)) for model in models]
    del scores[schedule.max_iter - schedule.n_earlier :]
    saved_predictions = [journal.load(f"predictions {index}") for index in range(len(scores))]
    # The latest round stands in for any whose predictions were not saved.
    latest = [] if all(saved_predictions) else [to_numpy(torch.cat(predict(states)))[kept]]
    predictions = [(saved or latest)[0] for saved in saved_predictions]

    n_solves = (schedule.max_iter - states[0].n_rounds) * schedule.n_batches * len(splits)
    with progress(None, "Finding the best round", schedule.verbose, max(0, n_solves)) as bar:
        pairs = zip(splits, states, strict=True)
        runs = [rounds(solver, schedule, train, state, bar.update) for (train, _), state in pairs]
        for latest_states in [] if _has_stalled(scores) else zip(*runs, strict=True):
            outputs = predict(latest_states)
            moments = torch.stack(list(map(problem.moments, outputs, splits))).sum(dim=0)
            scores.append(problem.score(moments))
            predictions.append(to_numpy(torch.cat(outputs))[kept].copy())
            journal.save(f"predictions {len(scores) - 1}", predictions[-1:])
            arrays = [part for state in latest_states for part in state.model]
            journal.save(f"validation {len(scores) % 2}", [scores, *arrays])
            if _has_stalled(scores):
                break
    best = problem.choose(table := np.array(scores))
    if schedule.n_earlier:
        # Few new samples give a noisy score, so the model moves no further than it must.
        best = (table >= table.max(axis=0) - 1 / len(held_rows[kept])).argmax(axis=0)
    best_outputs = np.take_along_axis(np.array(predictions), best[None, None], axis=0)[0]
    return best + 1, table.mean(axis=1), HeldOut(held_rows[kept], best_outputs)


def _has_stalled(scores: list[np.ndarray]) -> bool:
    earlier, recent = scores[:-_PATIENCE], scores[-_PATIENCE:]
    return bool(earlier) and bool((np.max(recent, 0) < np.max(earlier, 0) + _LEAST_GAIN).all())
