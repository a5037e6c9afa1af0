"""What the analyzer and the projector share: reading filters, in `fit` and after it."""

import math
import operator
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from sklearn.base import clone
from sklearn.utils.validation import check_is_fitted, validate_data

from .._runtime.device import resolve_device
from .._sklearn.estimator import ArrayTransformer
from .._sklearn.parameters import check_verbose
from ..operators import Geometry, LayerSettings
from ._filters import Filters, as_weights, holds_layers, read_layers, stack_weights


class BaseFilterTransformer(ArrayTransformer):
    input_size: Any
    filter_shape: Any
    device: str
    verbose: Any

    def _read(self, X: Any, *, reset: bool) -> tuple[Filters, Geometry]:
        """The filters on the device. Weights that come after `fit` get the geometry seen there."""
        if not reset:
            check_is_fitted(self)
        check_verbose(self.verbose)
        device = resolve_device(self.device)
        with torch.no_grad():
            filters = read_layers(X) if holds_layers(X) else self._read_weights(X, reset)
        if reset and filters.layers:
            self._refuse_another_geometry(filters)
        if not reset and filters.shape != self.filter_shape_:
            raise ValueError(
                f"X has filters of shape {filters.shape}, but {type(self).__name__} was fitted on "
                f"filters of shape {self.filter_shape_}. Use fit_transform."
            )
        geometry = filters.settings.geometry(filters.shape, self.input_size)
        if reset:
            self.filter_shape_: tuple[int, ...] = filters.shape
            self.geometry_ = asdict(filters.settings)
            self.n_features_in_ = math.prod(filters.shape)
        return replace(filters, stack=filters.stack.detach().to(device)), geometry

    def _fit_each(self, layers: Any, names: Sequence[str], mode: Any) -> list[Any]:
        """The results of a clone for each of some unlike layers. The attributes are joined."""
        self.estimators_ = [clone(self).set_output(transform="default") for _ in layers]
        results = [own.fit_transform(at) for own, at in zip(self.estimators_, layers, strict=True)]
        self.n_features_in_ = sum(own.n_features_in_ for own in self.estimators_)
        for name in names:
            setattr(self, name, joined([getattr(own, name) for own in self.estimators_], mode))
        return results

    def _transform_each(self, layers: Any) -> list[Any]:
        if not isinstance(layers, list | tuple) or len(layers) != len(self.estimators_):
            raise ValueError(
                f"{type(self).__name__} was fitted on a list of {len(self.estimators_)} unlike "
                "layers. Pass such a list, or use fit_transform."
            )
        return [own.transform(at) for own, at in zip(self.estimators_, layers, strict=True)]

    def _geometry_parameters(self) -> dict[str, Any]:
        parameters = self.get_params()
        return {name: parameters[name] for name in asdict(LayerSettings()) if name in parameters}

    def _refuse_another_geometry(self, filters: Filters) -> None:
        """A parameter may repeat what the layer has, or be at its default."""
        own = filters.settings
        for name, value in self._geometry_parameters().items():
            if repr(value) == repr(getattr(LayerSettings(), name)):
                continue
            asked = replace(own, **{name: value})
            shapes = (each.geometry(filters.shape, None) for each in (own, asked))
            if own.is_linear or operator.ne(*shapes) or own.transposed != asked.transposed:
                raise ValueError(
                    f"A layer brings its own geometry, and {name}={value!r} is another. Leave "
                    f"{name} out, or pass the layer's weight."
                )

    def _read_weights(self, X: Any, reset: bool) -> Filters:
        from_torch = isinstance(X, torch.Tensor)
        is_linear_weight = (
            not reset and self.geometry_["is_linear"] and np.shape(X) == self.filter_shape_[:2]
        )
        if not from_torch and not is_linear_weight and _is_table(X):
            X = validate_data(self, X, reset=reset, dtype=[np.float64, np.float32, np.float16])
        weights = as_weights(X)
        given_shape = tuple(weights.shape)
        if reset:
            settings = LayerSettings(**self._geometry_parameters())
            stack = stack_weights(weights, self.filter_shape, self.input_size, from_torch)
        else:
            settings = LayerSettings(**self.geometry_)
            weights = weights[..., None] if settings.is_linear else weights
            stack = stack_weights(weights, self.filter_shape_, self.input_size, from_torch)
        return Filters(stack, settings, given_shape=given_shape)


def joined(parts: list[np.ndarray], mode: Any = "constant") -> np.ndarray:
    """One below the other, with short rows padded."""
    if parts[0].ndim == 1:
        return np.concatenate(parts)
    width = max(part.shape[1] for part in parts)
    return np.vstack([np.pad(part, ((0, 0), (0, width - part.shape[1])), mode) for part in parts])


def _is_table(X: Any) -> bool:
    """Whether X has at most two axes, so that scikit-learn is the one to check it."""
    if isinstance(X, list | tuple):
        return not X or (not isinstance(X[0], torch.Tensor) and np.ndim(X[0]) < 2)
    return getattr(X, "ndim", 2) <= 2
