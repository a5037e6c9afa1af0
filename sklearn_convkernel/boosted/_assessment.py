"""What a model knows of itself from held-out outputs: its score, calibration and novelty."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

from .._sklearn.formats import VersionedEstimator
from ..novelty._scale import Novelty, fit_scale
from ..training._set import HeldOut, TrainingSet

_ASSESSMENT = (
    "calibration_",
    "class_offsets_",
    "n_held_out_",
    "novelty_scale_",
    "held_out_",
    "held_out_score_",
)


class Assessed(VersionedEstimator):
    # From the kind of task.
    _calibrate: Callable[[TrainingSet, HeldOut | None, Any], None]
    _decode: Callable[[np.ndarray], np.ndarray]
    _metric: Callable[[np.ndarray, np.ndarray, np.ndarray], float]

    @property
    def held_out_mask_(self) -> np.ndarray:
        return np.isin(np.arange(self._held_out()["n_samples"]), self._held_out()["rows"])

    @property
    def held_out_predictions_(self) -> np.ndarray:
        return self._for_each_row(self._decode(self._held_out()["outputs"]))

    def _assess(self, data: TrainingSet, held_out: HeldOut | None, usual: Any) -> None:
        """Learn all that rests on the held-out outputs of the model's members, summed."""
        self._calibrate(data, held_out and held_out.fair(), usual)
        self.novelty_scale_, self.held_out_score_ = None, math.nan
        if not (held_out := self._keep_held_out(data, held_out)):
            return
        rows, fair, coding = held_out.rows, held_out.fair(), None
        if is_classifier(self):
            coding = data.stratifies and fair.outputs.shape[1] > 1
        self.novelty_scale_ = fit_scale(fair.distances, fair.outputs, coding)
        if len(rows) > 1:
            self.held_out_score_ = self._metric(
                data.y[rows], self._decode(held_out.outputs), data.sample_weights[rows]
            )

    def _assess_as(self, other: Any) -> None:
        self.__dict__.update({name: at for name, at in vars(other).items() if name in _ASSESSMENT})

    def _keep_held_out(self, data: TrainingSet, held_out: HeldOut | None) -> HeldOut | None:
        """Store the outputs for the rows as given. Returns them once for each merged row."""
        places = np.arange(len(data)) if data.places is None else data.places
        rows, outputs = np.arange(0), data.targets[:0]
        if held_out:
            held_out = held_out.at(np.unique(held_out.rows, return_index=True)[1])
            outputs = held_out.outputs + getattr(self, "class_offsets_", 0)
            outputs = outputs.astype(np.float32 if is_classifier(self) else np.float64)
            held_out, rows = (
                held_out._replace(outputs=outputs),
                np.flatnonzero(np.isin(places, held_out.rows)),
            )
            outputs = outputs[held_out.rows.searchsorted(places[rows])]
        self.held_out_ = {"n_samples": len(places), "rows": rows, "outputs": outputs}
        return held_out

    def _held_out(self) -> dict[str, Any]:
        check_is_fitted(self)
        return self._since_release("held_out_", "held-out predictions")

    def _for_each_row(self, values: np.ndarray) -> np.ndarray:
        """With NaN or None for rows that were not held out, which scikit-learn's metrics refuse."""
        if (mask := self.held_out_mask_).all():
            return values
        is_number = values.dtype.kind in "biuf"
        spread = np.full((len(mask), *values.shape[1:]), np.nan if is_number else None)
        spread[mask] = values
        return spread

    def _novelty(self) -> Novelty:
        self._since_release("held_out_", "novelty")
        if self.novelty_scale_ is None:
            raise ValueError(
                "novelty needs held-out samples, and in a regressor a kernel that is not "
                "precomputed. Fit on at least two samples of each class, from several groups."
            )
        return Novelty(self.novelty_scale_)

    def _since_release(self, attribute: str, what: str) -> Any:
        if (value := getattr(self, attribute, True)) is None:
            raise NotFittedError(
                f"This {type(self).__name__} was saved by an earlier release. It must be fitted "
                f"again to give {what}."
            )
        return value
