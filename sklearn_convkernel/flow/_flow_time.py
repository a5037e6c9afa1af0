"""Choosing the flow time on held-out rows."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from .._common.progress import Verbose, progress
from ._problem import Problem, Split

_TIMES_PER_DECADE = 6
_NEGLIGIBLE_SCORE = 1e-9


def choose_flow_time(
    gram: torch.Tensor, problem: Problem, splits: Sequence[Split], verbose: Verbose
) -> tuple[float, list[float]]:
    """The best time for one solve, and a list of its held-out score, if there are any splits."""
    whole = problem.flow(gram, np.arange(len(gram)))
    # Times are measured against the kernel's own scale, so the scale of the features has no effect.
    trace, noise = float(whole.matrix.trace()), whole.noise
    del whole
    if trace <= noise:
        return 1.0, []
    if not splits:
        return 2 * len(gram) / trace, []

    # From a flow that has barely started to one that has ended for every true eigenvalue.
    n_times = math.ceil(_TIMES_PER_DECADE * math.log10(10 * trace / noise))
    times = 0.1 / trace * 10 ** (np.arange(n_times) / _TIMES_PER_DECADE)
    moments = problem.targets.new_zeros(n_times, 3, problem.targets.shape[1])
    for train, held_out in progress(splits, "Choosing the flow time", verbose):
        flow = problem.flow(gram[train[:, None], train], train)
        cross = gram[held_out[:, None], train].double()
        for index, time in enumerate(times):
            alpha, intercept = flow.solve_by_spectrum(problem.targets[train], float(time))
            moments[index] += problem.moments(cross @ alpha + intercept, (train, held_out))

    scores = np.array([problem.score(sums) for sums in moments])
    shortest_best = np.argmax(scores >= scores.max() - _NEGLIGIBLE_SCORE)
    return float(times[shortest_best]), [float(scores[shortest_best])]
