"""What a fit works in: the plan, what that keeps, and a solver on top of it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .._runtime.device import float_dtype, needs_float64, to_tensor
from .._runtime.lazy import Samples
from .._runtime.memory import HOST, require_memory
from .._runtime.products import has_fast_int8
from .._runtime.tasks import Shared, find_workers, shareable
from .._sklearn.formats import Cache
from .._sklearn.steps import TRANSFORMS
from ..design._augment import Augmenter
from ..design._design import Design
from ..design._feature_matrix import FeatureMatrix
from ..design._kernels import Kernel, StoredKernel, check_gram, scale_gamma
from ..design._plan import Job, Plan, plan_fit
from ..design._spaces import DualSpace, PrimalSpace
from ..design._triangle import TriangleSpace
from ..novelty._region import fit_region
from ..novelty._sketch import Sketch
from ..nuisances._penalising import penalise
from ..solvers._batches import BatchSolver, RemoteBatchSolver
from ..solvers._boosting import Tuning
from ..solvers._problem import Problem
from ..solvers._rounds import Schedule
from ..training._set import TrainingSet
from ._predictor import Predictor
from ._uncertainty import usual_features

# Of more, the few that novelty needs are computed once more.
_MOST_SKETCHED_ROWS = 16_384
_LARGE_BATCH = 1024


@dataclass(frozen=True)
class Settings:
    """All that a fit takes from its estimator. The steps of `design` are not yet fitted."""

    design: Design
    schedule: Schedule
    job: Job
    augment: Any
    nuisances: Any
    fit_intercept: bool
    checkpoint_dir: Any


@dataclass(frozen=True)
class Workspace:
    """`samples` are preprocessed. `training` is their features, or a kernel function's input.

    Where features are not kept, a `sketch` of them may be taken as the fit reads them.
    """

    design: Design
    plan: Plan
    samples: Samples
    training: Any
    sketch: Sketch | None = None

    def predictor(
        self, path: np.ndarray, intercepts: np.ndarray, is_primal: bool, data: TrainingSet
    ) -> Predictor:
        """The model of these rounds, for the features and the rows as they were given."""
        design = self.design
        if not (np.isfinite(path).all() and np.isfinite(intercepts).all()):
            raise ValueError("The coefficients overflowed. Scale y down, or lower flow_time.")
        if design.kernel == "linear":
            if not is_primal and len(intercepts) <= self.plan.most_primal_rounds:
                path, is_primal = self.training.primal(path), True
            intercepts = intercepts - self.training.at_origin(path, is_primal)
        if not is_primal and data.places is not None:
            # Copies share their coefficient, and the rows at place -1 get none.
            shares = path / np.bincount(data.places + 1)[1:, None, None]
            path = np.where(data.places[:, None, None] < 0, 0, shares[data.places])
        kept = None if is_primal or design.kernel == "precomputed" else self._own_samples(data)
        has_error_bars = not data.is_classification and not design.has_user_kernel
        usual = usual_features(self.training) if has_error_bars else None
        predictor = Predictor(design, is_primal, path, intercepts, kept, usual, Cache())
        if kept is not None and design.kernel != "linear" and data.places is None:
            predictor.remember(self.training)
        return predictor

    def with_region(self, predictor: Predictor, tuning: Tuning) -> tuple[Predictor, Tuning]:
        """Add where the training features lie, and how far from there the held-out ones are."""
        if tuning.held_out is None or self.design.kernel == "precomputed":
            return predictor, tuning
        design, features = self.design, self.training
        features = (
            design.as_features(np.asarray(self.samples)) if design.has_user_kernel else features
        )
        # So few images are not worth sending to any workers.
        source = features.source and replace(
            features.source, settings=design.settings | {"n_jobs": None}
        )
        sketch = self.sketch or Sketch(replace(features, source=source))
        region, held_out = fit_region(sketch, tuning.data, tuning.held_out)
        return replace(predictor, region=region), tuning._replace(held_out=held_out)

    def _own_samples(self, data: TrainingSet) -> np.ndarray:
        """Another row stands in for one that was left out, whose coefficient is zero."""
        design = self.design
        if data.places is None and design.features is None and hasattr(design.kernel, "X_fit_"):
            return design.kernel.X_fit_
        what, way_out = "The model's copy of the training samples", "Use kernel='linear'."
        require_memory(self.samples.nbytes, HOST, what, way_out)
        if data.places is None:
            return np.array(self.samples, order="C")
        stand_ins = np.arange(len(data.places)) % len(data)
        return np.asarray(self.samples)[np.where(data.places < 0, stand_ins, data.places)]


def build(
    settings: Settings, design: Design, samples: Any, data: TrainingSet
) -> tuple[Workspace, BatchSolver]:
    """For a `design` with fitted steps. The solver alone holds a Gram matrix."""
    problem, job = Problem.of(data, design.device, bool(settings.fit_intercept)), settings.job
    if design.has_user_kernel:
        work = Workspace(design, plan := _plan(job, design), samples, design.kernel_input(samples))
        # In fit alone, an exact kernel keeps its tiles in the estimator's folder.
        saving = design.settings | {"checkpoint_dir": settings.checkpoint_dir}
        kernel = _user_kernel(replace(design, settings=saving), work.training, plan)
        return work, BatchSolver(DualSpace(kernel, len(data), not plan.checks_whole_gram), problem)

    features = design.training_features(samples, settings.fit_intercept)
    if needs_float64(data.targets):
        features = replace(features, dtype=np.dtype(float), own_dtype=np.dtype(float))
    workers = find_workers(design.settings["n_jobs"])
    plan = _plan(_with_features(job, features, workers.count if workers else 1), design)
    features = replace(features, int8=plan.int8)
    # Each round mends the rounding of those before it.
    has_large_rounds = settings.schedule.has_rounds and job.batch_size >= _LARGE_BATCH
    is_coarse = plan.int8 or (has_large_rounds and features.dtype == np.float32)
    problem = problem._replace(is_coarse=is_coarse)
    if plan.features:
        features = features.keep(features.device if plan.features == "device" else HOST)
    gamma = scale_gamma(design.kernel, features) if design.gamma == "scale" else float(design.gamma)
    design = replace(design, gamma=gamma, int8_origin=features.origin if plan.int8 else None)
    is_dual = not plan.most_primal_rounds
    design, features = penalise(design, features, data, settings.nuisances, is_dual)
    is_worth_it = features.is_computed and len(data) <= _MOST_SKETCHED_ROWS and not workers
    sketch = Sketch(features) if is_worth_it else None
    features = sketch.features if sketch else features
    work, seed = Workspace(design, plan, samples, features, sketch), data.seed
    if plan.space == "dual":
        named = design.named_kernel(features, features)
        dual = TriangleSpace(named) if plan.gram else DualSpace(named, len(data))
        return work, BatchSolver(dual, problem)
    augment = Augmenter.before(design, samples, settings.augment, seed) if job.augments else None
    primal = PrimalSpace(features, augment, plan.keeps_batch, plan.has_few_columns)
    # Batches are worth sending to workers only where each has features to compute.
    if workers and features.is_computed:
        remote = Shared(shareable(samples)), workers, design.settings["device"]
        return work, RemoteBatchSolver(primal, problem, *remote)
    return work, BatchSolver(primal, problem)


def _with_features(job: Job, features: FeatureMatrix, n_workers: int) -> Job:
    """The job with what only its features can tell."""
    # A checkpoint keeps its precision on any processor.
    is_wanted = has_fast_int8(features.device) if job.int8 is None else job.int8
    n_columns, itemsize = features.n_columns, features.dtype.itemsize
    job = replace(job, n_columns=n_columns, itemsize=itemsize, int8=False, n_workers=n_workers)
    if (source := features.source) is None:
        return job
    if not source.streams:
        require_memory(
            2 * job.batch_size * features.n_columns * features.own_dtype.itemsize,
            HOST,
            f"{features.n_columns:,} features of a batch of {job.batch_size:,} samples",
            "Lower batch_size, or use features that have an iter_blocks method.",
        )
        return replace(job, features="whole")
    may_round = source.offers("is_standardized", *TRANSFORMS) and features.dtype == np.float32
    return replace(job, features="blocks", int8=may_round and is_wanted)


def _plan(job: Job, design: Design) -> Plan:
    plan, verbose = plan_fit(job, design.free_memory()), design.settings["verbose"]
    n_values = job.batch_size * (job.n_columns if plan.has_few_columns else job.batch_size)
    what = f"Solving a batch of {job.batch_size:,} samples"
    require_memory(8 * 8 * n_values, design.device, what, "Lower batch_size.")
    if verbose and verbose != "auto":
        print(plan)
    return plan


def _user_kernel(design: Design, samples: np.ndarray, plan: Plan) -> Kernel:
    """A callable or precomputed kernel, which may not be positive semidefinite."""
    device = design.device
    kernel: Kernel = StoredKernel(samples, device)
    if callable(design.kernel):
        kernel = function = design.function_kernel(samples, samples)
        if plan.gram:
            matrix = function.function(samples, samples)
            on_device = plan.gram == "device" and device != HOST
            stored = to_tensor(matrix, device, float_dtype(matrix)) if on_device else matrix
            kernel = StoredKernel(stored, device)
    if plan.checks_whole_gram:
        check_gram(kernel.gram(np.arange(len(samples))))
    return kernel
