"""Scoring flow times on held-out rows."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from .._common.memory import TILE_VALUES
from .._common.progress import Verbose, progress
from ._problem import Problem, Split

_TIMES_PER_DECADE = 6
_NEGLIGIBLE_SCORE = 1e-9


def score_flow_times(
    gram: torch.Tensor, problem: Problem, splits: Sequence[Split], verbose: Verbose
) -> tuple[list[float], list[float]]:
    """Ascending times and their held-out scores; or one default time, if nothing can be scored."""
    whole = problem.flow(gram, np.arange(len(gram)))
    # Times are measured against the kernel's own scale, so the scale of the features has no effect.
    trace, noise = float(whole.matrix.trace()), whole.noise
    del whole
    if trace <= noise:
        return [1.0], []
    if not splits:
        return [2 * len(gram) / trace], []

    # From a flow that has barely started to one that has ended for every true eigenvalue.
    n_times = math.ceil(_TIMES_PER_DECADE * math.log10(10 * trace / noise))
    times = [0.1 / trace * 10 ** (index / _TIMES_PER_DECADE) for index in range(n_times)]
    moments = problem.targets.new_zeros(n_times, 3, problem.targets.shape[1])
    group_size = max(1, TILE_VALUES // problem.targets.numel())
    groups = moments.new_tensor(times).split(group_size)
    for train, held_out in progress(splits, "Choosing the flow time", verbose):
        flow = problem.flow(gram[train[:, None], train], train)
        cross = gram[held_out[:, None], train].double()
        predictions = flow.predict_at_times(cross, problem.targets[train], groups)
        for sums, predicted in zip(moments.split(group_size), predictions, strict=True):
            sums += problem.moments(predicted, (train, held_out))

    scores = [problem.score(sums) for sums in moments]
    # Once the flow has ended, a longer time only brings it nearer to the rounding noise.
    while len(scores) > 1 and abs(scores[-1] - scores[-2]) < _NEGLIGIBLE_SCORE:
        scores.pop()
    return times[: len(scores)], scores
