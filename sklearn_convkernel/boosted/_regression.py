"""From numbers to targets, and from outputs to predictions with error bars."""

from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import check_array

from .._runtime.device import float_dtype
from .._sklearn.inputs import unmasked
from ..novelty._scale import warn_if_far
from ..training._set import HeldOut, TrainingSet
from ._learner import Learner, rounded
from ._predictor import LAST_ROUND
from ._uncertainty import error_bars, fit_error_bars


class Regression(MultiOutputMixin, RegressorMixin, Learner):
    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Predict the targets of the samples.

        Parameters
        ----------
        X : array-like of shape (n_samples, ...)
        return_std : bool, default=False
            Also return the standard deviation of each prediction's error. It is that of held-out
            samples with like predictions, and grows for a prediction outside the training targets'
            range, or a sample whose features are far from the training samples'.

        Returns
        -------
        targets : ndarray of shape (n_samples,) or (n_samples, n_outputs)
        std : ndarray of the same shape
            Only with `return_std`.
        """
        if return_std:
            return self._with_error_bars(X)
        return self._shape_like_targets(self._outputs(X)[:, 0])

    def _with_error_bars(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        members, samples = self._members(), self._read(X)
        self._require_calibration()
        outputs = distances = factors = np.zeros(())
        for weight, member in members:
            own, far, widening = member.outputs_and_widening(samples)
            outputs, factors = outputs + weight * own, factors + weight * widening[:, None]
            distances = distances + np.mean(weight) * far
        mean = rounded(outputs, members, float_dtype(samples), LAST_ROUND)[:, 0]
        warn_if_far(self, distances, self._far_limits(members))
        std = self._error_bars(outputs[:, 0], factors).astype(mean.dtype)
        return self._shape_like_targets(mean), self._shape_like_targets(std)

    def _validate_targets(self, y: Any) -> np.ndarray:
        y = check_array(unmasked(y, "y"), ensure_2d=False, dtype=np.float64, input_name="y")
        self.target_shape_ = y.shape[1:]
        return y

    def _coded(self, data: TrainingSet) -> TrainingSet:
        return replace(data, targets=data.y.reshape(len(data), -1), weights=data.sample_weights)

    def _calibrate(self, data: TrainingSet, held_out: HeldOut | None, usual: Any) -> None:
        self.calibration_ = fit_error_bars(data, held_out) | {"usual_features": usual}

    def _error_bars(self, outputs: np.ndarray, factors: Any = 1.0) -> np.ndarray:
        return error_bars(self.calibration_, outputs, factors)

    def _decode(self, outputs: np.ndarray) -> np.ndarray:
        return self._shape_like_targets(outputs).copy()

    def _metric(self, y: np.ndarray, predictions: np.ndarray, weights: np.ndarray) -> float:
        # In units of the largest, the squares cannot overflow.
        unit = np.abs([y, predictions]).max(axis=(0, 1)).clip(min=np.finfo(float).tiny)
        return float(r2_score(y / unit, predictions / unit, sample_weight=weights))

    def _shape_like_targets(self, columns: np.ndarray) -> np.ndarray:
        return columns if self.target_shape_ else columns[:, 0]
