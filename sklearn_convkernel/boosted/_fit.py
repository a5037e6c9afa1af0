"""Fitting one member of a model: from a training set to a predictor and its held-out outputs."""

from dataclasses import replace
from functools import partial

import numpy as np

from .._runtime.precision import full_precision
from ..design._design import Design
from ..solvers._batches import BatchSolver
from ..solvers._boosting import Tuning, boost, solve_once, tune
from ..solvers._copy_search import copies_in_space
from ..solvers._journal import Journal, probe_steps
from ..solvers._rounds import Schedule
from ..training._set import TrainingSet
from ._blind import BlindSteps
from ._predictor import Predictor
from ._workspace import Settings, Workspace, build


def fit_member(settings: Settings, data: TrainingSet, journal: Journal) -> tuple[Predictor, Tuning]:
    schedule, dtype, blind = settings.schedule, None, BlindSteps(settings)
    design, samples = settings.design.fitted(data, schedule.augments)

    with full_precision(design.device):
        work, solver = build(settings, design, samples, data)
        if schedule.has_rounds:
            journal, dtype = begin_rounds(work, solver, schedule, journal)
            tuning = tune_afresh(solver, blind, design, data, journal)
            model = boost(solver, schedule, tuning, dtype, journal)
        else:
            leaks = data.splits and settings.design.learns_from_labels(design, data)
            blind_gram = partial(blind.gram, data, solver) if leaks else None
            tuning, model = solve_once(solver, schedule, data, blind_gram)
        del solver  # It may hold the Gram matrix.
        predictor = work.predictor(*model, dtype is not None, data)
        return blind.rescaled(*work.with_region(predictor, tuning))


def begin_rounds(
    work: Workspace, solver: BatchSolver, schedule: Schedule, journal: Journal
) -> tuple[Journal, np.dtype | None]:
    """The journal's entries for these steps, and the dtype of the rounds if they are primal."""
    is_primal = work.plan.space == "primal" and work.plan.most_primal_rounds >= schedule.max_iter
    dtype = work.training.own_dtype if is_primal else None
    if journal.folder:
        probe = probe_steps(solver.space, schedule.n_rows, work.design.device)
        journal = journal.begin(probe, work.plan.int8, f"{solver.space.checkpoint_name} {dtype}")
    return journal, dtype


def tune_afresh(
    solver: BatchSolver, blind: BlindSteps, fitted: Design, data: TrainingSet, journal: Journal
) -> Tuning:
    """Tune rounds that begin from nothing. Steps that learn from labels get one split."""
    settings = blind.settings
    if data.splits and settings.design.learns_from_labels(fitted, data):
        data = data.with_copies(partial(copies_in_space, solver, data.seed))
        data = replace(data, splits=data.leak_free_splits()[-1:])
        solver = (blind.solver(data, data.splits[0]) if data.splits else None) or solver
    return tune(solver, replace(settings.schedule, n_earlier=0), data, journal)
