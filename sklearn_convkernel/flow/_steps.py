"""Running what the user nests in a boosted estimator: transformers and kernel functions."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn import config_context
from sklearn.base import clone
from sklearn.utils import check_array

from .._common.inputs import from_containers


@dataclass(frozen=True)
class Step:
    """A transformer that follows its owner's `settings` wherever its own say "auto"."""

    transformer: Any
    settings: dict[str, Any]

    def fit(self, X: np.ndarray, y: np.ndarray, seed: int) -> Any:
        """A fitted clone, seeded by the owner unless it has a seed of its own."""
        unfitted = clone(self.transformer)
        unseeded = [
            name
            for name, value in unfitted.get_params().items()
            if name.rpartition("__")[2] == "random_state" and value is None
        ]
        inherited = self._inherited()
        unfitted.set_params(**dict.fromkeys(unseeded, seed), **inherited)
        return unfitted.fit(X, y).set_params(**dict.fromkeys(inherited, "auto"))

    def transform(self, X: np.ndarray) -> np.ndarray:
        with config_context(transform_output="default"):
            return _dense(self._configured().transform(X), self._name())

    def blocks(self, X: np.ndarray) -> Iterator[np.ndarray]:
        """Flat features in blocks of columns. A transformer that cannot stream gives one block."""
        if hasattr(self.transformer, "iter_blocks"):
            for block in self._configured().iter_blocks(X):
                yield _dense(block, self._name())
        else:
            yield self.transform(X).reshape(len(X), -1)

    def _inherited(self) -> dict[str, Any]:
        own = self.transformer.get_params(deep=False)
        return {name: value for name, value in self.settings.items() if own.get(name) == "auto"}

    def _configured(self) -> Any:
        return copy.copy(self.transformer).set_params(**self._inherited())

    def _name(self) -> str:
        return f"returned by {type(self.transformer).__name__}"


def checked_kernel(function: Callable[..., Any]) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    def call(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        values = from_containers(function(left, right))
        if np.shape(values) != (len(left), len(right)):
            raise ValueError(
                "kernel(X, Y) must return a matrix of shape (len(X), len(Y)), here "
                f"{(len(left), len(right))}; it returned shape {np.shape(values)}."
            )
        return _dense(values, "returned by the kernel")

    return call


def _dense(values: Any, name: str) -> np.ndarray:
    values = values.toarray() if hasattr(values, "toarray") else from_containers(values)
    return check_array(values, allow_nd=True, input_name=name)
