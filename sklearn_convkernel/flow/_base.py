"""What the boosted regressor and classifier share: their parameters, fitting and outputs."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_array
from sklearn.utils.validation import check_is_fitted

from .._common.device import float_dtype, full_precision, resolve_device, to_numpy, to_tensor
from .._common.inputs import check_same_shape, from_containers, validate_samples
from .._common.memory import HOST, fits_with_room, require_memory
from .._common.parameters import (
    check_choice,
    check_integer,
    check_number,
    check_transformer,
    check_verbose,
    draw_seed,
)
from .._common.progress import Verbose
from .._common.steps import Step, checked_kernel
from ._boosting import Booster, Solution, plan_batches
from ._feature_matrix import Compute, FeatureMatrix
from ._holdout import check_cv_parameter, holdout_splits
from ._kernels import FunctionKernel, Kernel, NamedKernel, StoredKernel, multiply, scale_gamma
from ._linear import dual_at_origin, primal_at_origin, primal_coefficients
from ._problem import Problem
from ._storage import keep_features_if_worthwhile, named_kernel_space, user_kernel_space

_KERNEL_NAMES = ("linear", "rbf", "laplacian", "poly", "precomputed")
_VALUES_PER_CALL = 2**26


class BaseBoostedExpm(BaseEstimator):
    """Learns a matrix of targets. Subclasses code `y` into it and decode the outputs."""

    # With metadata routing on, take `groups` without being asked, as the group splitters do.
    __metadata_request__fit: ClassVar = {"groups": True}

    def __init__(
        self,
        *,
        preprocess: Any = None,
        features: Any = None,
        kernel: Any = "linear",
        gamma: float | str = "scale",
        degree: int = 3,
        coef0: float = 1.0,
        flow_time: float | str = "auto",
        learning_rate: float = 1.0,
        batch_size: int = 2560,
        coverage: float = 2 / 3,
        max_iter: int = 100,
        early_stopping: bool = True,
        cv: Any = 5,
        solver: str = "auto",
        fit_intercept: bool = True,
        device: str = "auto",
        random_state: Any = None,
        verbose: Verbose = "auto",
    ) -> None:
        self.preprocess = preprocess
        self.features = features
        self.kernel = kernel
        self.gamma = gamma
        self.degree = degree
        self.coef0 = coef0
        self.flow_time = flow_time
        self.learning_rate = learning_rate
        self.batch_size = batch_size
        self.coverage = coverage
        self.max_iter = max_iter
        self.early_stopping = early_stopping
        self.cv = cv
        self.solver = solver
        self.fit_intercept = fit_intercept
        self.device = device
        self.random_state = random_state
        self.verbose = verbose

    @property
    def coef_(self) -> np.ndarray:
        if self.solver_ != "primal":
            raise AttributeError("coef_ needs the primal solver; this model has dual_coef_.")
        return self._shape_like_targets(self.coef_path_[:, -1]).T

    @property
    def dual_coef_(self) -> np.ndarray:
        if self.solver_ != "dual":
            raise AttributeError("dual_coef_ needs the dual solver; this model has coef_.")
        return self._shape_like_targets(self.coef_path_[:, -1])

    @property
    def intercept_(self) -> np.ndarray:
        return self._shape_like_targets(self.intercept_path_)[-1]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self._is_precomputed()
        tags.input_tags.three_d_array = not self._is_precomputed()
        return tags

    def _shape_like_targets(self, columns: np.ndarray) -> np.ndarray:
        return columns

    def _is_precomputed(self) -> bool:
        return isinstance(self.kernel, str) and self.kernel == "precomputed"

    def _check_parameters(self) -> None:
        if isinstance(self.kernel, type) or not callable(self.kernel):
            check_choice("kernel, unless it is a function,", self.kernel, _KERNEL_NAMES)
        check_number("gamma", self.gamma, or_else="scale")
        check_integer("degree", self.degree, 1)
        check_number("coef0", self.coef0, allow_zero=True)
        check_number("flow_time", self.flow_time, or_else="auto")
        # Above 2, a round can leave a larger error than it found.
        check_number("learning_rate", self.learning_rate, maximum=2)
        check_integer("batch_size", self.batch_size, 4)
        check_number("coverage", self.coverage, maximum=1)
        check_integer("max_iter", self.max_iter, 1)
        check_choice("early_stopping", self.early_stopping, (True, False))
        check_cv_parameter(self.cv)
        check_choice("solver", self.solver, ("auto", "dual", "primal"))
        check_choice("fit_intercept", self.fit_intercept, (True, False))
        check_verbose(self.verbose)
        resolve_device(self.device)
        if self.solver == "primal" and self.kernel != "linear":
            raise ValueError("solver='primal' needs kernel='linear'. Use solver='auto'.")
        for name in ("preprocess", "features"):
            step = getattr(self, name)
            if step is None:
                continue
            check_transformer(name, step)
            if self._is_precomputed():
                raise ValueError(f"With kernel='precomputed', X is the kernel: leave {name}=None.")

    def _validate_training_samples(self, X: Any, y: Any) -> np.ndarray:
        self._check_parameters()
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        samples = validate_samples(self, X, reset=True)
        if self._is_precomputed() and samples.shape != (len(samples),) * 2:
            raise ValueError(f"A precomputed kernel must be square in fit; got {samples.shape}.")
        self.input_shape_ = samples.shape[1:]
        self.kernel_, self.degree_, self.coef0_ = self.kernel, self.degree, self.coef0
        return samples

    def _fit(
        self,
        samples: np.ndarray,
        y: np.ndarray,
        targets: np.ndarray,
        weights: np.ndarray,
        groups: Any,
        is_classification: bool,
    ) -> None:
        device, seed = resolve_device(self.device), draw_seed(self.random_state)
        n_rows = len(samples)
        n_batches, batch_size = plan_batches(n_rows, self.batch_size, self.coverage)
        require_memory(
            8 * 8 * batch_size**2,
            device,
            f"Solving a batch of {batch_size:,} samples",
            "Lower batch_size.",
        )
        if groups is not None:
            groups = check_array(
                from_containers(groups), ensure_2d=False, dtype=None, input_name="groups"
            )
            if groups.shape != (n_rows,):
                raise ValueError(f"groups must have shape ({n_rows},); got {groups.shape}.")
        flow_time = None if self.flow_time == "auto" else float(self.flow_time)
        splits = []
        if flow_time is None or (self.early_stopping and n_batches > 1):
            splits = holdout_splits(self.cv, samples, y, groups, is_classification, seed)
        samples = self._fit_steps(samples, y, targets.shape[1], seed)

        with full_precision(device):
            features = None
            if callable(self.kernel) or self._is_precomputed():
                kernel = self._kernel(samples, samples, device)
                space = user_kernel_space(kernel, n_rows, device, _learns(self.kernel))
            else:
                features = self._training_features(samples, device)
                features = keep_features_if_worthwhile(features, batch_size)
                self.gamma_ = (
                    scale_gamma(self.kernel, features)
                    if self.gamma == "scale"
                    else float(self.gamma)
                )
                kernel = self._named_kernel(features, features)
                space = named_kernel_space(kernel, n_batches > 1, self.solver == "primal")
            problem = Problem(
                to_tensor(targets, device, np.float64),
                to_tensor(weights, device, np.float64),
                bool(self.fit_intercept),
                is_classification,
            )
            solution = Booster(
                space,
                problem,
                n_batches,
                batch_size,
                self.learning_rate,
                self.max_iter,
                self.early_stopping,
                seed,
                self.verbose,
            ).fit(flow_time, splits)
            del space
            self._store(solution, samples, features)

    def _fit_steps(
        self, samples: np.ndarray, y: np.ndarray, n_outputs: int, seed: int
    ) -> np.ndarray:
        """Fit the nested estimators, and return the samples as `preprocess` leaves them."""
        self.preprocess_ = self.features_ = None
        if self.preprocess is not None:
            self.preprocess_ = self._step(self.preprocess).fit(samples, y, seed)
            samples = self._step(self.preprocess_).transform(samples)
        if self.features is not None:
            self.features_ = self._step(self.features).fit(samples, y, seed)
            n_columns = getattr(self.features_, "n_features_out_", 0)
            require_memory(
                2 * 8 * n_columns * (n_outputs + 1),
                HOST,
                f"A model of {n_columns:,} features",
                "Use fewer features.",
            )
        if _learns(self.kernel):
            self.kernel_ = self._step(self.kernel).fit(self._kernel_input(samples), y, seed)
        return samples

    def _store(
        self, solution: Solution, samples: np.ndarray, features: FeatureMatrix | None
    ) -> None:
        if not (np.isfinite(solution.alphas).all() and np.isfinite(solution.intercepts).all()):
            raise ValueError("The coefficients overflowed. Scale y down, or lower flow_time.")
        self.flow_time_ = solution.flow_time
        self.n_iter_ = len(solution.intercepts)
        self.validation_scores_ = np.array(solution.validation_scores)
        self.solver_ = "dual"
        self.coef_path_, self.intercept_path_ = solution.alphas, solution.intercepts
        if features is not None and self.kernel == "linear":
            n_bytes = solution.intercepts.size * features.n_columns * features.own_dtype.itemsize
            if self.solver == "primal" or (self.solver == "auto" and fits_with_room(n_bytes, HOST)):
                self.solver_ = "primal"
                self.coef_path_ = primal_coefficients(features, solution.alphas)
                self.intercept_path_ -= primal_at_origin(features, self.coef_path_)
            else:
                self.intercept_path_ -= dual_at_origin(features, solution.alphas)
        if self.features_ is None and hasattr(self.kernel_, "X_fit_"):
            self.X_fit_ = self.kernel_.X_fit_
        elif self.solver_ == "dual" and not self._is_precomputed():
            require_memory(
                samples.nbytes, HOST, "The model's copy of the training samples", "Use fewer."
            )
            self.X_fit_ = samples.copy()

    def _outputs(self, X: Any, rounds: slice) -> np.ndarray:
        """The outputs after the given rounds, of shape (samples, rounds, outputs)."""
        check_is_fitted(self)
        samples = validate_samples(self, X, reset=False)
        dtype, device = float_dtype(samples), resolve_device(self.device)
        if self.preprocess_ is not None:
            samples = self._step(self.preprocess_).transform(samples)
        elif self.features_ is None:
            check_same_shape(self, samples.shape[1:], self.input_shape_)

        rows, coefficients = np.arange(len(samples)), self.coef_path_[:, rounds]
        with full_precision(device):
            if self.kernel_ == "linear" and self.solver_ == "dual":
                training_features = self._training_features(self.X_fit_, device)
                coefficients = primal_coefficients(training_features, coefficients)
            flat = to_tensor(
                coefficients.reshape(len(coefficients), -1), device, coefficients.dtype
            )
            if self.kernel_ == "linear":
                features = FeatureMatrix(samples, self._compute(), len(flat), device, self.verbose)
                product = features.multiply(rows, flat)
            else:
                kernel = self._kernel(samples, getattr(self, "X_fit_", samples), device)
                product = multiply(kernel, rows, flat, self.verbose)
        outputs = to_numpy(product).reshape(len(rows), *coefficients.shape[1:])
        outputs += self.intercept_path_[rounds]
        if not np.abs(outputs).max() <= np.finfo(dtype).max:
            raise ValueError(f"The predictions overflow {dtype}. Scale X as it was in fit.")
        return outputs.astype(dtype)

    def _step(self, transformer: Any) -> Step:
        return Step(transformer, {"device": self.device, "verbose": self.verbose})

    def _compute(self) -> Compute | None:
        return None if self.features_ is None else self._step(self.features_).blocks

    def _training_features(self, samples: np.ndarray, device: torch.device) -> FeatureMatrix:
        compute, streams = self._compute(), hasattr(self.features_, "iter_blocks")
        # An intercept, or a kernel of distances, makes the model blind to a shift of the features.
        centre = self.kernel_ in ("rbf", "laplacian") or (
            self.kernel_ == "linear" and self.fit_intercept
        )
        return FeatureMatrix.for_training(samples, compute, streams, centre, device, self.verbose)

    def _named_kernel(self, features: FeatureMatrix, training: FeatureMatrix) -> NamedKernel:
        return NamedKernel(self.kernel_, features, training, self.gamma_, self.degree_, self.coef0_)

    def _kernel(self, samples: np.ndarray, training: np.ndarray, device: torch.device) -> Kernel:
        """The kernel between preprocessed samples and preprocessed training samples."""
        if self.kernel_ == "precomputed":
            return StoredKernel(samples, device)
        if not callable(self.kernel_):
            training_features = self._training_features(training, device)
            return self._named_kernel(
                replace(training_features, samples=samples), training_features
            )
        right = self._kernel_input(training)
        left = right if samples is training else self._kernel_input(samples)
        if not _learns(self.kernel_):
            return FunctionKernel(checked_kernel(self.kernel_), left, right, device)
        # It tiles its own work, so large calls give it a true time estimate.
        tile_shape = max(1, _VALUES_PER_CALL // len(right)), len(right)
        function = checked_kernel(self._step(self.kernel_).call)
        return FunctionKernel(function, left, right, device, tile_shape)

    def _kernel_input(self, samples: np.ndarray) -> np.ndarray:
        return samples if self.features_ is None else self._step(self.features_).transform(samples)


def _learns(kernel: Any) -> bool:
    """Whether a kernel function is an estimator too, as `MyrtleKernel` is."""
    return hasattr(kernel, "fit")
