"""What the boosted and the one-step estimators share, above their members and any solver."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_consistent_length

from .._runtime.device import float_dtype, needs_float64, resolve_device
from .._sklearn.formats import VersionedEstimator
from .._sklearn.inputs import check_same_shape, validate_samples
from .._sklearn.parameters import check_choice, check_n_jobs, check_verbose
from ..export._model import ExportedModel
from ..training._merging import one_per_row, validate_weights
from ..training._set import HeldOut, TrainingSet
from ._heat_maps import Choose, heat_maps
from ._predictor import LAST_ROUND, Members

# Outputs stay in float64 if float32 would round off this share of what the samples add to them.
_MOST_ROUNDING = 1e-3
_TRANSFORMS = "augment", "nuisances"


class Learner(VersionedEstimator):
    """Learns a matrix of targets. `Classification` or `Regression` codes `y` and decodes it."""

    # With metadata routing on, take `groups` without being asked, as the group splitters do.
    __metadata_request__fit: ClassVar = {"groups": True}

    # From the estimator: its fitted members, and the validated samples of a call.
    _predictors: Callable[[], Members]
    _read: Callable[[Any], np.ndarray]
    # From the kind of task.
    _validate_targets: Callable[[Any], np.ndarray]
    _coded: Callable[[TrainingSet], TrainingSet]
    _calibrate: Callable[[TrainingSet, HeldOut | None, Any], None]

    # torchvision's transforms have a `get_params` of their own, which scikit-learn would take for
    # an estimator's. So both of these work on a copy without them.
    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The parameters by name; with `deep`, also those of the nested estimators."""
        bare, transforms = self._without_transforms()
        return BaseEstimator.get_params(bare, deep) | transforms

    def __sklearn_clone__(self) -> Self:
        bare, transforms = self._without_transforms()
        fresh = BaseEstimator.__sklearn_clone__(bare)
        vars(fresh).update(copy.deepcopy(transforms))
        return fresh

    def explain(self, X: Any, target: Any = None) -> np.ndarray:
        """Heat maps: how much each pixel adds to a class's score or to a predicted target.

        A map is the gradient times the pixel's distance from its channel's mean, summed over the
        channels and slightly smoothed. Positive values speak for the class, or raise the target.
        Each step needs a `to_torch` method, and the kernel must be "linear", "rbf" or "poly".

        Parameters
        ----------
        X : array-like of shape (n_images, ...)
        target : label, array-like of shape (n_images,) or int, default=None
            The class to explain, for all the images or for each; by default the predicted one.
            With several targets or labels, the number of one; by default all.

        Returns
        -------
        maps : ndarray of shape (n_images, height, width)
            For all of several targets or labels, (n_images, n_outputs, height, width).
        """
        members, samples = self._members(), self._read(X)
        if np.squeeze(samples[0]).shape != tuple(side for side in self.input_shape_ if side > 1):
            check_same_shape(self, samples.shape[1:], self.input_shape_)
        choose, n_maps = self._scores_to_explain(target, len(samples))
        maps = heat_maps(members, samples.reshape(-1, *self.input_shape_), choose, n_maps)
        return maps[:, 0] if n_maps == 1 else maps

    def to_torch(self) -> torch.nn.Module:
        """The model as a torch module from raw samples to scores, with all its steps.

        It can be differentiated, moved to any device, and exported with `torch.export` or to ONNX.
        Each step needs a `to_torch` method of its own, and the kernel a name.

        Returns
        -------
        module : torch.nn.Module
            Takes a tensor of any dtype that is laid out as `X` was in `fit`. Returns what
            `decision_function` does or, for a regressor, `predict`.
        """
        members = self._members()
        is_flat = members[0][1].intercepts.shape[1] == 1 and not getattr(self, "target_shape_", ())
        return ExportedModel(members, is_flat).eval()

    def _without_transforms(self) -> tuple[Self, dict[str, Any]]:
        transforms = {name: at for name, at in vars(self).items() if name in _TRANSFORMS}
        bare = copy.copy(self)
        bare.__dict__.update(dict.fromkeys(transforms))
        return bare, transforms

    def _members(self) -> Members:
        """With a classifier's offsets in each, which is right since their weights sum to 1."""
        members, offsets = self._predictors(), getattr(self, "class_offsets_", 0)
        return [(w, replace(at, intercepts=at.intercepts + offsets)) for w, at in members]

    def _resources(self) -> dict[str, Any]:
        return {"device": self.device, "n_jobs": self.n_jobs, "verbose": self.verbose}

    def _given_rows(
        self, X: Any, y: Any, sample_weight: Any, groups: Any, cv: Any, first_step: Any = None
    ) -> TrainingSet:
        """The validated arguments of `fit`, whose rows are not yet merged or coded."""
        check_n_jobs(self.n_jobs)
        check_verbose(self.verbose)
        resolve_device(self.device)
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        X = validate_samples(self, X, reset=True, first_step=first_step)
        self.input_shape_ = X.shape[1:]
        check_consistent_length(X, y := self._validate_targets(y))
        weights = validate_weights(sample_weight, len(X))
        groups = None if groups is None else one_per_row(groups, len(X), "groups", None)
        return TrainingSet(X, y, weights, groups, cv, is_classifier(self))

    def _scores_to_explain(self, target: Any, n_samples: int) -> tuple[Choose, int]:
        """For outputs that do not exclude each other: the one at index `target`, or all."""
        weights = np.eye(self._members()[0][1].intercepts.shape[1])
        check_choice("target", target, (None, *range(len(weights))))
        weights = weights if target is None else weights[[int(target)]]
        return lambda _, outputs: np.tile(weights, (len(outputs), 1, 1)), len(weights)

    def _require_calibration(self) -> None:
        if getattr(self, "calibration_", True) is None:
            raise NotFittedError(
                f"This {type(self).__name__} was saved without a calibration, by an earlier "
                "release. It must be fitted again to give probabilities or error bars."
            )

    def _outputs(self, X: Any, rounds: slice = LAST_ROUND) -> np.ndarray:
        """The outputs after the given rounds, of shape (samples, rounds, outputs)."""
        members, samples = self._members(), self._read(X)
        outputs = sum(weight * member.outputs(samples, rounds) for weight, member in members)
        return rounded(outputs, members, float_dtype(samples), rounds)


def rounded(outputs: Any, members: Members, dtype: np.dtype, rounds: slice) -> np.ndarray:
    """In `dtype`, unless that cannot hold what the samples add to the intercepts."""
    if not np.isfinite(outputs).all():
        raise ValueError("The predictions overflow. Scale X as it was in fit.")
    if needs_float64(outputs):
        return outputs
    narrow, intercepts = outputs.astype(dtype), sum(w * at.intercepts[rounds] for w, at in members)
    signal, rounding = (np.abs(outputs - at).max(axis=(0, 1)) for at in (intercepts, narrow))
    return outputs if np.any((signal > 0) & (rounding > _MOST_ROUNDING * signal)) else narrow
