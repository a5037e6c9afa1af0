"""What the boosted and the one-step estimators share, above their members and any solver."""

import copy
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils.validation import check_consistent_length, check_is_fitted

from .._runtime.device import float_dtype, needs_float64, resolve_device, to_numpy
from .._sklearn.inputs import check_same_shape, validate_samples
from .._sklearn.parameters import check_choice, check_n_jobs, check_verbose
from ..export._model import ExportedModel
from ..export._onnx import write_onnx
from ..novelty._scale import warn_if_far
from ..training._merging import one_per_row, validate_weights
from ..training._set import TrainingSet
from ._assessment import Assessed
from ._heat_maps import Choose, heat_maps
from ._predictor import LAST_ROUND, Members

# Outputs stay in float64 if float32 would round off this share of what the samples add to them.
_MOST_ROUNDING = 1e-3
_TRANSFORMS = "augment", "nuisances"
# A row of a narrower table may lie anywhere. A wider one holds the features of an image.
_FEWEST_IMAGE_FEATURES = 1000


class Learner(Assessed):
    """Learns a matrix of targets. `Classification` or `Regression` codes `y` and decodes it."""

    # With metadata routing on, take `groups` without being asked, as the group splitters do.
    __metadata_request__fit: ClassVar = {"groups": True}

    # From the estimator: its fitted members, and the validated samples of a call.
    _predictors: Callable[[], Members]
    _read: Callable[[Any], np.ndarray]
    # From the kind of task.
    _validate_targets: Callable[[Any], np.ndarray]
    _coded: Callable[[TrainingSet], TrainingSet]
    _link: Callable[[], torch.nn.Module]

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

        A map shares out, among the pixels, what the score gains over a strongly blurred copy of the
        image. Positive values speak for the class, or raise the target.
        Each step needs a `to_torch` method, and the kernel must be "linear", "rbf" or "poly".

        Parameters
        ----------
        X : array-like of shape (n_images, ...)
        target : label, array-like of shape (n_images,) or int, default=None
            The class to explain, for all the images or for each; by default the predicted one.
            With several targets or labels, the number of one; by default all.

        Returns
        -------
        maps : ndarray of shape (n_images, height, width) or (n_volumes, depth, height, width)
            For all of several targets or labels, the second axis is that of the outputs.
        """
        members, samples = self._members(), self._read(X)
        if np.squeeze(samples[0]).shape != tuple(side for side in self.input_shape_ if side > 1):
            check_same_shape(self, samples.shape[1:], self.input_shape_)
        choose, n_maps = self._scores_to_explain(target, len(samples))
        maps = heat_maps(members, samples.reshape(-1, *self.input_shape_), choose, n_maps)
        return maps[:, 0] if n_maps == 1 else maps

    def novelty(self, X: Any) -> np.ndarray:
        """How unlike the training samples each sample is, from 0 to 1.

        It is the share of held-out training samples that look more usual, so about 1% of ordinary
        samples are above 0.99. It weighs the distance of the features from those of the training
        samples and, in a classifier, how weak the highest output is.

        Parameters
        ----------
        X : array-like of shape (n_samples, ...)

        Returns
        -------
        novelty : ndarray of shape (n_samples,)
        """
        members, scale = self._members(), self._novelty()
        outputs, distances = _summed(members, self._read(X), LAST_ROUND)
        return to_numpy(scale(torch.from_numpy(distances), torch.from_numpy(outputs[:, 0])))

    def to_torch(self, output: str | Sequence[str] = "scores") -> torch.nn.Module:
        """The model as a torch module from raw samples to its results, with all its steps.

        It can be differentiated, moved to any device, and exported with `torch.export` or to ONNX.
        Each step needs a `to_torch` method of its own, and the kernel a name.

        Parameters
        ----------
        output : {"scores", "probabilities", "novelty"} or a tuple of them, default="scores"
            What `decision_function` (for a regressor, `predict`), `predict_proba` or `novelty`
            gives.

        Returns
        -------
        module : torch.nn.Module
            Takes a tensor of any dtype that is laid out as `X` was in `fit`. Returns a tensor, or a
            tuple of them.
        """
        members, names = self._members(), output if isinstance(output, list | tuple) else [output]
        kinds = ("scores", "novelty", *("probabilities",) * is_classifier(self))
        for name in names or [output]:
            check_choice("output", name, kinds)
        is_flat = members[0][1].intercepts.shape[1] == 1 and not getattr(self, "target_shape_", ())
        link = self._link() if "probabilities" in names else None
        novelty = self._novelty() if "novelty" in names else None
        return ExportedModel(members, is_flat, output, link, novelty).eval()

    def to_onnx(self, path: str | os.PathLike) -> None:
        """Write one ONNX file, which runs with neither this package nor torch.

        Its input "samples" is float32, for any number of samples that are laid out as `X` was in
        `fit`; float64, if the pixels have too large an offset for that. A classifier's outputs are
        "labels", "probabilities" and "novelty", and its metadata have the "classes" as JSON. A
        regressor's are "predictions" and "novelty". It needs the `onnx` extra.

        Parameters
        ----------
        path : str or path
        """
        check_is_fitted(self)
        output = (
            "scores",
            *["probabilities"] * is_classifier(self),
            *["novelty"] * bool(self.novelty_scale_),
        )
        labels = getattr(self, "classes_", None), bool(getattr(self, "multilabel_dtype_", None))
        write_onnx(self.to_torch(output), self.input_shape_, *labels, path)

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

    def _check_learnable(self, data: TrainingSet) -> None:
        """Refuse rows that could not begin a model."""

    def _keep_classes(self, previous: Any) -> None:
        """Before a warm start, whose rows may lack some."""

    def _scores_to_explain(self, target: Any, n_samples: int) -> tuple[Choose, int]:
        """For outputs that do not exclude each other: the one at index `target`, or all."""
        weights = np.eye(self._members()[0][1].intercepts.shape[1])
        check_choice("target", target, (None, *range(len(weights))))
        weights = weights if target is None else weights[[int(target)]]
        return lambda rows, _: np.tile(weights, (rows.stop - rows.start, 1, 1)), len(weights)

    def _require_calibration(self) -> None:
        self._since_release("calibration_", "probabilities or error bars")

    def _outputs(self, X: Any, rounds: slice = LAST_ROUND) -> np.ndarray:
        """The outputs after the given rounds, of shape (samples, rounds, outputs)."""
        members, samples = self._members(), self._read(X)
        if (limits := self._far_limits(members)) is None:
            members = [(w, replace(at, region=None)) for w, at in members]
        outputs, distances = _summed(members, samples, rounds)
        outputs = rounded(outputs, members, float_dtype(samples), rounds)
        warn_if_far(self, distances, limits)
        return outputs

    def _far_limits(self, members: Members) -> np.ndarray | None:
        is_table = not members[0][1].design.has_images(self.input_shape_)
        limits = [np.mean(w) * at.region["limits"] for w, at in members if at.region]
        if len(limits) < len(members) or (
            is_table and self.n_features_in_ < _FEWEST_IMAGE_FEATURES
        ):
            return None
        return np.sum(limits, axis=0)


def _summed(members: Members, samples: np.ndarray, rounds: slice) -> tuple[Any, Any]:
    parts = [(w, *member.outputs_and_distances(samples, rounds)) for w, member in members]
    return sum(w * own for w, own, _ in parts), sum(np.mean(w) * own for w, _, own in parts)


def rounded(outputs: Any, members: Members, dtype: np.dtype, rounds: slice) -> np.ndarray:
    """In `dtype`, unless that cannot hold what the samples add to the intercepts."""
    if not np.isfinite(outputs).all():
        raise ValueError("The predictions overflow. Scale X as it was in fit.")
    if needs_float64(outputs):
        return outputs
    narrow, intercepts = outputs.astype(dtype), sum(w * at.intercepts[rounds] for w, at in members)
    signal, rounding = (np.abs(outputs - at).max(axis=(0, 1)) for at in (intercepts, narrow))
    return outputs if np.any((signal > 0) & (rounding > _MOST_ROUNDING * signal)) else narrow
