"""The boosted estimators' parameters, and their checks."""

import os
from collections.abc import Callable
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.frozen import FrozenEstimator
from sklearn.preprocessing import TargetEncoder
from sklearn.utils import Tags

from .._runtime.memory import HOST, require_memory
from .._runtime.progress import Verbose
from .._sklearn.descriptions import describe
from .._sklearn.estimator import with_constructor
from .._sklearn.formats import VersionedEstimator, neutral_additions
from .._sklearn.parameters import check_choice, check_integer, check_number, check_transformer
from .._sklearn.steps import affects_result, parameters_of
from ..design._design import Design
from ..design._plan import Job
from ..design._sources import FeatureSource
from ..nuisances._pairs import check_nuisances
from ..solvers._batch_flow import as_flow_time
from ..solvers._rounds import Schedule, plan_batches
from ..training._splits import check_cv_parameter
from ._workspace import Settings

_KERNEL_NAMES = ("linear", "rbf", "laplacian", "poly", "precomputed")


@with_constructor
class BoostedParameters(VersionedEstimator):
    preprocess: Any = None
    augment: Callable[..., Any] | None = None
    features: Any = None
    nuisances: Any = None
    kernel: Any = "linear"
    gamma: float | str = "scale"
    degree: int = 3
    coef0: float = 1.0
    flow_time: Any = "auto"
    learning_rate: float = 1.0
    batch_size: int = 2560
    coverage: float = 2 / 3
    max_iter: int = 100
    early_stopping: bool = True
    cv: Any = 5
    solver: str = "auto"
    fit_intercept: bool = True
    warm_start: bool = False
    checkpoint_dir: str | os.PathLike | None = None
    device: str = "auto"
    n_jobs: int | None = None
    random_state: Any = None
    verbose: Verbose = "auto"

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self._is_precomputed()
        tags.input_tags.three_d_array = not self._is_precomputed()
        return tags

    def _is_precomputed(self) -> bool:
        return isinstance(self.kernel, str) and self.kernel == "precomputed"

    def _check_parameters(self) -> None:
        if isinstance(self.kernel, type):
            raise ValueError(f"kernel is a class. Pass an instance, {self.kernel.__name__}().")
        if not callable(self.kernel):
            check_choice("kernel, unless it is a function,", self.kernel, _KERNEL_NAMES)
        check_number("gamma", self.gamma, or_else="scale")
        check_integer("degree", self.degree, 1)
        check_number("coef0", self.coef0, allow_zero=True)
        for time in self.flow_time if np.ndim(self.flow_time) == 1 else [self.flow_time]:
            check_number("flow_time", time, or_else=None if np.ndim(self.flow_time) else "auto")
        # Above 2, a round can leave a larger error than it found.
        check_number("learning_rate", self.learning_rate, maximum=2)
        check_integer("batch_size", self.batch_size, 4)
        check_number("coverage", self.coverage, maximum=1)
        check_integer("max_iter", self.max_iter, 1)
        check_choice("early_stopping", self.early_stopping, (True, False))
        check_cv_parameter(self.cv)
        check_choice("solver", self.solver, ("auto", "dual", "primal"))
        check_choice("fit_intercept", self.fit_intercept, (True, False))
        check_choice("warm_start", self.warm_start, (True, False))
        if self.solver == "primal" and self.kernel != "linear":
            raise ValueError("solver='primal' needs kernel='linear'. Use solver='auto'.")
        if check_nuisances(self.nuisances) and self.kernel not in ("linear", "rbf", "poly"):
            raise ValueError("nuisances needs the kernel 'linear', 'rbf' or 'poly'.")
        if self.augment is not None:
            if isinstance(self.augment, type) or not callable(self.augment):
                raise ValueError(
                    "augment must be a function of one image, a torchvision transform instance or "
                    f"None; got {self.augment!r}. Join several with v2.Compose."
                )
            if self.kernel != "linear" or self.solver == "dual":
                raise ValueError(
                    "augment needs the primal solver: use kernel='linear' and solver='auto'. For "
                    "mirror images, MyrtleKernel has invariance='flip'."
                )
        for name in ("preprocess", "features"):
            step = getattr(self, name)
            if step is None:
                continue
            is_source = name == "features" and isinstance(step, FeatureSource)
            check_transformer(name, step, "iter_blocks" if is_source else "transform")
            if _fits_a_target_encoder(step):
                raise ValueError(
                    f"A TargetEncoder in {name} would leak each sample's target into its features, "
                    "since only its fit_transform prevents that. Put it before this estimator in a "
                    "Pipeline."
                )
            if self._is_precomputed():
                raise ValueError(f"With kernel='precomputed', X is the kernel: leave {name}=None.")

    def _fit_settings(self, targets: np.ndarray, channels: Any, seed: int) -> Settings:
        n_rows, n_outputs = targets.shape
        if np.shape(self.flow_time) not in ((), (n_outputs,)):
            raise ValueError(
                f"flow_time has {len(self.flow_time)} values, and the model has {n_outputs} "
                "outputs. Give one number, or one for each."
            )
        if isinstance(width := getattr(self.features, "n_components", None), Integral):
            what = f"A model of {width:,} features"
            way_out = "Use fewer features: lower their n_components."
            require_memory(2 * 8 * int(width) * (n_outputs + 1), HOST, what, way_out)
        time = None if isinstance(self.flow_time, str) else as_flow_time(self.flow_time)
        count, size = plan_batches(n_rows, self.batch_size, self.coverage)
        augments = self.augment is not None
        rounds = self.learning_rate, self.max_iter, self.early_stopping, time
        schedule = Schedule(n_rows, count, size, *rounds, self.verbose, augments, seed)
        kernel = self.kernel, self.degree, self.coef0, self.gamma
        design = Design(self._resources(), self.preprocess, self.features, *kernel, channels)
        kind = schedule.has_rounds, design.kernel_kind, self.solver, augments
        job = Job(n_rows, 1, n_outputs, count, size, *kind, is_penalised=bool(self.nuisances))
        changes = self.augment, self.nuisances
        return Settings(design, schedule, job, *changes, self.fit_intercept, self.checkpoint_dir)

    def _describe_parameters(self) -> dict[str, str]:
        """The parameters that affect the model, nested ones too, as reproducible text."""
        return {
            name: describe(value)
            for name, value in sorted(self.get_params().items())
            if affects_result(name)
        }

    def _checkpoint_key(self) -> dict[str, str]:
        """That description, without what a later release has added and the user has left alone."""
        neutral = neutral_additions(self)
        return {
            name: text for name, text in self._describe_parameters().items() if name not in neutral
        }


def _fits_a_target_encoder(step: Any) -> bool:
    parts = [step, *parameters_of(step).values()]
    frozen = {id(part.estimator) for part in parts if isinstance(part, FrozenEstimator)}
    return any(isinstance(part, TargetEncoder) and id(part) not in frozen for part in parts)
