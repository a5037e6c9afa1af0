"""Running what the user nests in an estimator: transformers and kernel functions."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn import config_context
from sklearn.base import clone
from sklearn.utils import check_array

from .device import Values, float_dtype, resolve_device
from .inputs import from_containers
from .lazy import Samples

_DEFAULTS = {"device": "auto", "verbose": "auto", "n_jobs": None}
# These say where and how the work is done, and not what comes of it.
_WITHOUT_EFFECT = ("backend", "checkpoint_dir", "device", "n_jobs", "verbose", "warm_start")


@dataclass(frozen=True)
class Step:
    """A transformer that follows its owner's `settings` wherever its own are at their default."""

    transformer: Any
    settings: dict[str, Any]

    def fit(self, X: Samples, y: np.ndarray, seed: int) -> Any:
        """A fitted clone, seeded by the owner unless it has a seed of its own."""
        fitted = self._clone(seed, {})
        with config_context(transform_output="default"):
            fitted.fit(self._input(X), y)
        own = self.transformer.get_params()
        fitted.set_params(**{name: own[name] for name in self._inherited()})
        return fitted

    def fit_transform(self, X: np.ndarray, seed: int, **fallbacks: Any) -> np.ndarray:
        """What a clone makes of X. It gets those of `fallbacks` that it has, and leaves at None."""
        with config_context(transform_output="default"):
            return _dense(self._clone(seed, fallbacks).fit_transform(self._input(X)), self._name())

    def transform(self, X: Samples) -> np.ndarray:
        with config_context(transform_output="default"):
            return _dense(self._configured().transform(self._input(X)), self._name())

    def call(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """For a transformer that is also a kernel function."""
        return self._configured()(self._input(left), self._input(right))

    def blocks(self, X: Samples) -> Iterator[Values]:
        """Flat features in blocks of columns. A transformer that cannot stream gives one block."""
        device = resolve_device(self.settings["device"])
        if device.type == "cuda" and self._is_ours() and hasattr(self.transformer, "iter_blocks"):
            yield from self._configured()._iter_tensors(X, device)
        elif hasattr(self.transformer, "iter_blocks"):
            for block in self._configured().iter_blocks(self._input(X)):
                yield _dense(block, self._name())
        else:
            yield self.transform(X).reshape(len(X), -1)

    def _clone(self, seed: int, fallbacks: dict[str, Any]) -> Any:
        fresh, values = clone(self.transformer), self._inherited()
        unset = [name for name, value in fresh.get_params().items() if value is None]
        for name in unset:
            if (setting := name.rpartition("__")[2]) == "random_state":
                # Two like parts of a union must not draw the same numbers.
                values[name], seed = seed, (seed + 1) % 2**32
            elif setting in fallbacks:
                values[name] = fallbacks[setting]
        fresh.set_params(**values)
        return fresh

    def _inherited(self) -> dict[str, Any]:
        return {
            name: self.settings[setting]
            for name, value in self.transformer.get_params().items()
            if (setting := name.rpartition("__")[2]) in self.settings
            and value == _DEFAULTS[setting] != self.settings[setting]
        }

    def _configured(self) -> Any:
        return with_parameters(self.transformer, self._inherited())

    def _input(self, X: Samples) -> Samples:
        """Our own transformers convert integers a tile at a time, and so need no float copy."""
        if reads_in_parts(self.transformer):
            return X
        return np.asarray(X) if self._is_ours() else _float_copy(np.asarray(X))

    def _is_ours(self) -> bool:
        return type(self.transformer).__module__ == "sklearn_convkernel"

    def _name(self) -> str:
        return f"returned by {type(self.transformer).__name__}"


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
        if name.endswith("_")
    }
    return copy.deepcopy(fitted, shared).set_params(**parameters)


def reads_in_parts(transformer: Any) -> bool:
    """Whether it takes `LazyRows` and `Crops`."""
    return getattr(transformer, "_reads_in_parts", False)


def checked_kernel(function: Callable[..., Any]) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    def call(left: np.ndarray, right: np.ndarray) -> np.ndarray:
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
