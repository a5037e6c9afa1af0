"""From labels to targets, and from outputs to labels and probabilities."""

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags, assert_all_finite, check_array, column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from .._runtime.memory import HOST, require_memory
from .._sklearn.estimator import guarded_by
from .._sklearn.inputs import unmasked
from .._sklearn.parameters import check_choice, check_number
from ..training._copies import row_ids
from ..training._set import HeldOut, TrainingSet
from ._calibration import Link, against_the_rest, calibrate, log_probabilities, with_top
from ._heat_maps import Choose
from ._learner import Learner


class Classification(ClassifierMixin, Learner):
    @property
    def held_out_proba_(self) -> np.ndarray:
        return self._for_each_row(self._calibrated(self._held_out()["outputs"], np.exp))

    def decision_function(self, X: Any) -> np.ndarray:
        """The output per class; for two classes, one that is positive for `classes_[1]`.

        Parameters
        ----------
        X : array-like of shape (n_samples, ...)

        Returns
        -------
        outputs : ndarray of shape (n_samples, n_classes) or (n_samples,)
        """
        outputs = self._outputs(X)[:, 0]
        return outputs[:, 0] if outputs.shape[1] == 1 else outputs

    def predict(self, X: Any) -> np.ndarray:
        """Predict the labels of the samples.

        Parameters
        ----------
        X : array-like of shape (n_samples, ...)

        Returns
        -------
        labels : ndarray of shape (n_samples,) or, if multi-label, (n_samples, n_classes)
        """
        return self._decode(self._outputs(X)[:, 0])

    @guarded_by(Learner._require_calibration)
    def predict_proba(self, X: Any) -> np.ndarray:
        """Probabilities, calibrated on held-out samples. The highest is the predicted class's.

        Parameters
        ----------
        X : array-like of shape (n_samples, ...)

        Returns
        -------
        probabilities : ndarray of shape (n_samples, n_classes)
            A row sums to 1, unless the model is multi-label.
        """
        return self._probabilities(X, np.exp)

    @guarded_by(Learner._require_calibration)
    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The logarithms of `predict_proba`, which stay finite where that rounds to zero.

        Parameters
        ----------
        X : array-like of shape (n_samples, ...)

        Returns
        -------
        log_probabilities : ndarray of shape (n_samples, n_classes)
        """
        return self._probabilities(X, np.asarray)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _validate_targets(self, y: Any) -> np.ndarray:
        y = y.toarray() if issparse(y) else unmasked(y, "y")
        is_multilabel = np.ndim(y := np.asarray(y)) == 2 and y.shape[1] > 1
        y = check_array(y, input_name="y") if is_multilabel else column_or_1d(y, warn=True)
        assert_all_finite(y, input_name="y")
        check_classification_targets(y)
        if is_multilabel and not np.isin(y, (0, 1)).all():
            raise ValueError(
                f"y has shape {y.shape}, so it is multi-label and must hold only 0 and 1. For "
                "several classes in each column, use scikit-learn's MultiOutputClassifier."
            )
        # A class keeps its column even if none of its samples has a weight.
        self.classes_ = np.arange(y.shape[1]) if is_multilabel else np.unique(y)
        self.multilabel_dtype_ = y.dtype.name if is_multilabel else None
        return y

    def _check_learnable(self, data: TrainingSet) -> None:
        if data.stratifies and (data.y == data.y[0]).all():
            raise ValueError(f"y has only one class, {data.y[0]}. A classifier needs at least two.")

    def _keep_classes(self, previous: Any) -> None:
        if not self.multilabel_dtype_ and {*self.classes_.tolist()} <= {
            *previous.classes_.tolist()
        }:
            self.classes_ = previous.classes_

    def _coded(self, data: TrainingSet) -> TrainingSet:
        y, weights, n_classes = data.y, data.sample_weights, len(self.classes_)
        if self.multilabel_dtype_:
            weights = weights * self._multilabel_weights(data)
            return replace(data, targets=np.where(y, 1.0, -1.0), weights=weights)
        codes = self.classes_.searchsorted(y)
        require_memory(
            8 * 8 * len(y) * n_classes,
            HOST,
            f"Coding {n_classes:,} classes for {len(y):,} samples",
            "Merge classes, or use the regressor if y holds quantities.",
        )
        # Two classes need one column, which is positive for the second.
        coded_classes = [1] if n_classes == 2 else np.arange(n_classes)
        targets = np.where(codes[:, None] == coded_classes, 1.0, -1.0)
        class_weights = self._class_weights(np.bincount(codes, weights, n_classes))
        return replace(data, targets=targets, weights=weights * class_weights[codes])

    def _decode(self, outputs: np.ndarray) -> np.ndarray:
        chosen, dtype = self._alternatives(outputs).argmax(axis=-1), self.multilabel_dtype_
        return chosen.astype(dtype) if dtype else self.classes_[chosen]

    def _alternatives(self, outputs: np.ndarray) -> np.ndarray:
        """The outputs with a last axis of choices that exclude each other."""
        if self.multilabel_dtype_:
            return against_the_rest(outputs)
        return against_the_rest(outputs[:, 0]) if outputs.shape[1] == 1 else outputs

    def _scores_to_explain(self, target: Any, n_samples: int) -> tuple[Choose, int]:
        if self.multilabel_dtype_:
            return super()._scores_to_explain(target, n_samples)
        is_binary = len(self.classes_) == 2
        weights = np.array([[-1.0], [1.0]]) if is_binary else np.eye(len(self.classes_))
        if target is None:
            return lambda _, outputs: weights[self._alternatives(outputs()).argmax(axis=1), None], 1
        labels, codes = np.asarray(unmasked(target, "target")), self.classes_.tolist()
        if labels.shape not in ((), (n_samples,)) or not {*labels.ravel().tolist()} <= {*codes}:
            raise ValueError(
                f"target must be one of the classes {codes}, or one for each of the {n_samples:,} "
                f"images; got {labels!r}."
            )
        chosen = np.broadcast_to([*map(codes.index, labels.ravel().tolist())], n_samples)
        return lambda rows, _: weights[chosen[rows], None], 1

    def _calibrate(self, data: TrainingSet, held_out: HeldOut | None, usual: Any) -> None:
        rows, outputs, *_ = held_out or (np.arange(0), data.targets[:0])
        are_labels = bool(self.multilabel_dtype_) or outputs.shape[1] == 1
        known = outputs, data.targets[rows], data.calibration_weights()[rows]
        self.n_held_out_ = len(np.unique(rows))
        may_shift = getattr(self, "fit_intercept", True)
        self.calibration_, self.class_offsets_ = calibrate(*known, are_labels, may_shift)

    def _probabilities(self, X: Any, from_logs: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        outputs = self._outputs(X)[:, 0]
        if self.n_held_out_ == 0:
            warnings.warn(
                "No training sample could be held out, so these probabilities are not calibrated "
                "and say little. Fit on at least two samples of each class, from several groups.",
                stacklevel=3,
            )
        return self._calibrated(outputs, from_logs)

    def _calibrated(self, outputs: np.ndarray, from_logs: Callable[..., np.ndarray]) -> np.ndarray:
        scores = self._alternatives(outputs)
        values = from_logs(log_probabilities(scores, self.calibration_))
        values = with_top(values, scores.argmax(axis=-1), scores.dtype)
        return values[..., 1] if self.multilabel_dtype_ else values

    def _link(self) -> Link:
        self._require_calibration()
        return Link(self.calibration_, bool(self.multilabel_dtype_))

    def _metric(self, y: np.ndarray, predictions: np.ndarray, weights: np.ndarray) -> float:
        return float(
            np.average((y == predictions).reshape(len(y), -1).all(axis=1), weights=weights)
        )

    def _class_weights(self, totals: np.ndarray) -> np.ndarray:
        """`totals` is each class's sum of sample weights."""
        given = self.class_weight
        if not isinstance(given, Mapping):
            check_choice("class_weight, unless it is a dict,", given, ("balanced", None))
            balanced = totals.sum() / (np.count_nonzero(totals) * np.where(totals, totals, np.inf))
            return balanced if given else np.ones(len(totals))
        for label, weight in given.items():
            check_number(f"class_weight[{label!r}]", weight, allow_zero=True)
        # scikit-learn's lookup takes the label "1" for the number 1.
        labels = self.classes_.tolist()
        if set(given) - set(labels) and set(labels) - set(given):
            raise ValueError(f"class_weight has keys {list(given)}, but y has classes {labels}.")
        weights = np.array([given.get(label, 1) for label in labels], float)
        if not weights.any():
            raise ValueError("class_weight is zero for every class. Give one a positive weight.")
        return weights

    def _multilabel_weights(self, data: TrainingSet) -> np.ndarray | float:
        """As in `RidgeClassifier`, the product of the weights that balance each label."""
        check_choice("With a multi-label y, class_weight", self.class_weight, ("balanced", None))
        columns, weights = map(row_ids, data.y.T), data.sample_weights
        return math.prod(self._class_weights(np.bincount(at, weights))[at] for at in columns)
