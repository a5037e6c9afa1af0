"""Fitting one member of a model: from a training set to a predictor and its held-out outputs."""

import warnings
from dataclasses import replace
from functools import partial

import numpy as np

from .._runtime.precision import full_precision
from ..design._design import Design
from ..solvers._batches import BatchSolver
from ..solvers._boosting import Tuning, boost, solve_once, tune
from ..solvers._copy_search import copies_in_space
from ..solvers._journal import Journal, probe_steps
from ..solvers._problem import Gram
from ..solvers._rounds import Schedule
from ..training._set import TrainingSet
from ..training._splits import Split
from ._predictor import Predictor
from ._workspace import Settings, Workspace, build


def fit_member(settings: Settings, data: TrainingSet, journal: Journal) -> tuple[Predictor, Tuning]:
    schedule, dtype = settings.schedule, None
    design, samples = settings.design.fitted(data, schedule.augments)

    with full_precision(design.device):
        work, solver = build(settings, design, samples, data)
        if schedule.has_rounds:
            journal, dtype = begin_rounds(work, solver, schedule, journal)
            tuning = tune_afresh(solver, settings, design, data, journal)
            model = boost(solver, schedule, tuning, dtype, journal)
        else:
            leaks = data.splits and settings.design.learns_from_labels(design, data)
            tuning, model = solve_once(
                solver,
                schedule,
                data,
                partial(_blind_gram, settings, data, solver) if leaks else None,
            )
        del solver  # It may hold the Gram matrix.
        return work.with_region(work.predictor(*model, dtype is not None, data), tuning)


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
    solver: BatchSolver, settings: Settings, fitted: Design, data: TrainingSet, journal: Journal
) -> Tuning:
    """Tune rounds that begin from nothing. Steps that learn from labels get one split."""
    if data.splits and settings.design.learns_from_labels(fitted, data):
        data = data.with_copies(partial(copies_in_space, solver, data.seed))
        data = replace(data, splits=data.leak_free_splits()[-1:])
        solver = (_blind_solver(settings, data, data.splits[0]) if data.splits else None) or solver
    return tune(solver, replace(settings.schedule, n_earlier=0), data, journal)


def _blind_gram(settings: Settings, data: TrainingSet, solver: BatchSolver, split: Split) -> Gram:
    return (_blind_solver(settings, data, split) or solver).gram(np.arange(len(data)))


def _blind_solver(settings: Settings, data: TrainingSet, split: Split) -> BatchSolver | None:
    """A solver of all the rows, whose steps are fitted on the split's training part alone."""
    augments = settings.schedule.augments
    try:
        part = data.subset(split[0])
        design = settings.design.fitted(replace(part, X=np.asarray(part.X)), augments)[0]
        samples = design.preprocessed(data.X, augments)
        return build(settings, design, samples, data)[1]
    except ValueError as error:
        warnings.warn(
            f"A step learns from the labels, and cannot be fitted on the {len(split[0]):,} samples "
            f"that a split trains on: {error}\nIt has therefore seen the held-out labels, and the "
            "flow time and probabilities are overconfident. Make it ask less, or raise cv.",
            stacklevel=2,
        )
        return None
