"""Running what the user nests in an estimator: transformers and kernel functions."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from sklearn import config_context
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.utils import check_array
from sklearn.utils.validation import has_fit_parameter

from .._runtime.device import float_dtype
from .._runtime.lazy import Samples
from .._runtime.precision import callers_precision
from .inputs import from_containers

_DEFAULTS = {"device": "auto", "verbose": "auto", "n_jobs": None, "checkpoint_dir": None}
# These choose where and how the work is done, and do not affect the result.
_WITHOUT_EFFECT = ("backend", "checkpoint_dir", "device", "n_jobs", "verbose", "warm_start")
TRANSFORMS = ("transform", "iter_blocks")


@dataclass(frozen=True)
class Step:
    """A transformer that follows its owner's `settings` wherever its own are at their default."""

    transformer: Any
    settings: dict[str, Any]

    def fit(self, X: Samples, y: np.ndarray | None, seed: int, weights: np.ndarray) -> Any:
        """A fitted clone, seeded by the owner unless it has a seed of its own."""
        fitted, own = self._clone(seed, {}), parameters_of(self.transformer)
        is_weighted = np.ptp(weights) and has_fit_parameter(fitted, "sample_weight")
        with config_context(transform_output="default"):
            fitted.fit(self.input(X), y, **({"sample_weight": weights} if is_weighted else {}))
        if restored := {name: own[name] for name in self._inherited()}:
            fitted.set_params(**restored)
        return fitted

    def fit_transform(self, X: np.ndarray, seed: int, **fallbacks: Any) -> np.ndarray:
        """The output of a clone. `fallbacks` fill those of its parameters that are None."""
        with config_context(transform_output="default"):
            return self.checked(self._clone(seed, fallbacks).fit_transform(self.input(X)))

    def transform(self, X: Samples) -> np.ndarray:
        with config_context(transform_output="default"), callers_precision():
            return self.checked(self.configured().transform(self.input(X)))

    def call(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """For a transformer that is also a kernel function."""
        return self.configured()(left, right)

    def configured(self) -> Any:
        return with_parameters(self.transformer, self._inherited())

    @property
    def reads_in_parts(self) -> bool:
        return bool(self.offers("reads_in_parts", "fit", "__call__", *TRANSFORMS))

    def offers(self, member: str, *methods: str) -> Any:
        """An optional member, or None. It does not speak for a subclass's own `methods`."""
        step = unfrozen(self.transformer)
        for owner in (step, *type(step).__mro__):
            if member in (names := getattr(owner, "__dict__", {})):
                break
            if any(method in names for method in methods):
                return None
        return getattr(step, member, None)

    def input(self, X: Samples) -> Samples:
        return X if self.reads_in_parts else _float_copy(np.asarray(X))

    def checked(self, output: Any) -> np.ndarray:
        return _dense(output, f"returned by {type(self.transformer).__name__}")

    def _clone(self, seed: int, fallbacks: dict[str, Any]) -> Any:
        fresh, values = clone(self.transformer, safe=False), self._inherited()
        unset = [name for name, value in parameters_of(fresh).items() if value is None]
        for name in unset:
            if (setting := name.rpartition("__")[2]) == "random_state":
                # Two like parts of a union must not draw the same numbers.
                values[name], seed = seed, (seed + 1) % 2**32
            elif setting in fallbacks:
                values[name] = fallbacks[setting]
        if values:
            fresh.set_params(**values)
        return fresh

    def _inherited(self) -> dict[str, Any]:
        settings = {name: at for name, at in self.settings.items() if at != _DEFAULTS[name]}
        parameters = parameters_of(self.transformer) if settings else {}
        owners = {"": self.transformer} | {f"{name}__": at for name, at in parameters.items()}
        # Such a step fits clones of its parts, in which a setting from here would stay for good.
        closed = [path for path, at in owners.items() if getattr(at, "_hands_settings_on", False)]
        return {
            name: settings[setting]
            for name, value in parameters.items()
            if (setting := name.rpartition("__")[2]) in settings
            and not any(name.startswith(path) and name != path + setting for path in closed)
            and value == _DEFAULTS[setting]
        }


def unfrozen(step: Any) -> Any:
    return step.estimator if isinstance(step, FrozenEstimator) else step


def affects_result(parameter: str) -> bool:
    return parameter.rpartition("__")[2] not in _WITHOUT_EFFECT


def with_parameters(fitted: Any, parameters: dict[str, Any]) -> Any:
    """A copy with other parameters, which shares the fitted state."""
    if not parameters:
        return fitted
    shared = {
        id(value): value
        for part in (fitted, *fitted.get_params().values())
        for name, value in getattr(part, "__dict__", {}).items()
        if name.endswith("_") or name == "_cache" or isinstance(value, torch.nn.Module)
    }
    return copy.deepcopy(fitted, shared).set_params(**parameters)


def parameters_of(step: Any) -> dict[str, Any]:
    """A `FeatureSource` need not be a scikit-learn estimator."""
    return step.get_params() if hasattr(step, "get_params") else {}


def image_layout(*steps: Any) -> tuple[Any, str]:
    """The first `image_shape` and `data_format` that any of the steps, or of their parts, sets."""
    found: dict[str, Any] = {}
    for step in map(unfrozen, steps):
        for name, value in (getattr(step, "__dict__", {}) | parameters_of(step)).items():
            if value is not None and not (isinstance(value, str) and value == "auto"):
                found.setdefault(name.rpartition("__")[2], value)
    return found.get("image_shape"), found.get("data_format", "auto")


def checked_kernel(function: Callable[..., Any]) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    def call(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        with callers_precision():
            values = from_containers(function(*_float_copies(left, right)))
        if np.shape(values) != (len(left), len(right)):
            raise ValueError(
                "kernel(X, Y) must return a matrix of shape (len(X), len(Y)), here "
                f"{(len(left), len(right))}; it returned shape {np.shape(values)}."
            )
        return _dense(values, "returned by the kernel")

    return call


def _float_copy(samples: np.ndarray) -> np.ndarray:
    """The user's code may work in place, and its sums of integers would wrap round."""
    return samples.astype(float_dtype(samples))


def _float_copies(left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A kernel may save work when it gets one array twice."""
    floats = _float_copy(left)
    return floats, floats if right is left else _float_copy(right)


def _dense(values: Any, name: str) -> np.ndarray:
    values = values.toarray() if hasattr(values, "toarray") else from_containers(values)
    return check_array(values, allow_nd=True, input_name=name)
