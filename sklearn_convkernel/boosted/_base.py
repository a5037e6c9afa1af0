"""The scikit-learn shell that the boosted regressor and classifier share."""

import copy
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import is_classifier
from sklearn.utils.validation import check_is_fitted

from .._runtime.checkpoint import fingerprint, open_folder
from .._sklearn.estimator import all_or_nothing
from .._sklearn.parameters import draw_seed
from ..design._design import Design
from ..solvers._boosting import Tuning
from ..solvers._journal import Journal
from ..training._merging import MOST_MERGED_ROWS, merged
from ..training._set import TrainingSet
from ._fit import fit_member
from ._input import BoostedInput
from ._learner import Learner
from ._parameters import BoostedParameters
from ._predictor import Members, Predictor
from ._warm_start import Earlier, earlier_fit, has_same_rows, summary


class BaseBoostedExpm(BoostedParameters, BoostedInput, Learner):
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
        return self._shape_like_targets(self._members()[0][1].intercepts)[-1]

    @property
    def int8_features_(self) -> bool:
        return self.int8_origin_ is not None

    def fit(
        self, X: Any, y: Any, *unnamed: Any, sample_weight: Any = None, groups: Any = None
    ) -> Self:
        """Fit the steps, settle the flow time and the rounds, and learn from all the samples.

        Parameters
        ----------
        X : array-like of shape (n_samples, ...)
            Rows or images; for a precomputed kernel, its matrix (n_samples, n_samples).
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            The labels or the targets. For a classifier, a matrix of 0 and 1 is multi-label.
        *unnamed
            Refused, since weights and groups can look alike. Pass both by name.
        groups : array-like of shape (n_samples,), default=None
            Samples with the same value, such as tiles of one scene or images of one patient, are
            held out together.
        sample_weight : array-like of shape (n_samples,), default=None
            A weight of 2 counts a sample twice, and 0 leaves it out.
        """
        if any(argument is not None for argument in unnamed):
            raise TypeError(
                "A third argument of fit could be the weights or the groups. Name it: "
                "fit(X, y, sample_weight=...) or fit(X, y, groups=...)."
            )
        self._check_parameters()
        is_warm = self.warm_start and hasattr(self, "coef_path_")
        return self._fit(X, y, sample_weight, groups, copy.copy(self) if is_warm else None)

    @all_or_nothing
    def _fit(self, X: Any, y: Any, sample_weight: Any, groups: Any, previous: Any) -> Self:
        given = self._given_rows(X, y, sample_weight, groups, self.cv, self._first_step())
        if self._is_precomputed() and given.X.shape != (len(given),) * 2:
            raise ValueError(f"A precomputed kernel must be square in fit; got {given.X.shape}.")
        # Under augmentation each copy gets its own draws, so copies stay apart.
        most_rows = max(self.batch_size, MOST_MERGED_ROWS) if self.augment is None else 0
        data, seed = merged(given, most_rows, self._is_precomputed()), draw_seed(self.random_state)
        if previous and not has_same_rows(previous, data):
            self._keep_classes(previous)
        else:
            self._check_learnable(data)
        # Format 1 did not merge copies, so its checkpoints are of the rows as they were given.
        may_resume = self.checkpoint_dir is not None and data is not given and sample_weight is None
        is_begun = may_resume and self._journal(self._coded(given), None, seed).load("start")
        self._learn(self._coded(given if is_begun else data), given.X, seed, previous)
        return self

    def _learn(self, data: TrainingSet, X: np.ndarray, seed: int, previous: Any = None) -> Tuning:
        """From a training set, which other members may share, that was made of the samples `X`."""
        self.parameters_, self.data_summary_ = self._describe_parameters(), summary(data)
        earlier = previous and earlier_fit(self, previous, data, X)
        data = replace(data, X=self._fit_pixels(data.X, previous.channels_ if earlier else None))
        journal = self._journal(data, earlier, earlier.seed if earlier else seed)
        settings = self._fit_settings(data.targets, self.channels_, journal.seed)
        settings = replace(settings, job=journal.constrain(settings.job))
        settings = earlier.constrain(settings) if earlier else settings
        data = data.with_splits(journal.seed, settings.schedule.needs_splits)
        predictor, tuning = (earlier.extend if earlier else fit_member)(settings, data, journal)

        self._store(predictor, tuning)
        self.seed_, self.has_rounds_ = journal.seed, settings.schedule.has_rounds
        if self.solver_ == "dual":
            self.X_fingerprint_ = fingerprint(X)
        if earlier:
            self.data_summary_["rows"] = earlier.seen_rows
        if not earlier or (earlier.recalibrates and tuning.held_out):
            self._assess(data, tuning.held_out, predictor.usual_features)
        else:
            self._assess_as(previous)
            self._keep_held_out(data, tuning.held_out)
        return tuning

    def _journal(self, data: TrainingSet, earlier: Earlier | None, seed: int) -> Journal:
        if (folder := open_folder(self.checkpoint_dir)) is None:
            return Journal(seed)
        arrays = [data.X, data.targets, data.weights]
        arrays += [] if data.groups is None else [np.unique(data.groups, return_inverse=True)[1]]
        arrays += [earlier.predictor.path] if earlier else []
        # The description of a RandomState does not say what it will draw.
        known_seed = None if self.random_state is None and not earlier else seed
        rest = known_seed, *map(fingerprint, arrays)
        return Journal.open(folder, self._checkpoint_key(), rest, seed)

    def _store(self, predictor: Predictor, tuning: Tuning) -> None:
        design = predictor.design
        self.preprocess_, self.features_ = design.preprocess, design.features
        self.kernel_, self.degree_, self.coef0_ = design.kernel, design.degree, design.coef0
        if not design.has_user_kernel:
            self.gamma_ = design.gamma
        self.int8_origin_ = design.int8_origin
        self.nuisances_, self.nuisance_pairs_ = design.nuisances, design.pairs
        self.solver_ = "primal" if predictor.is_primal else "dual"
        self.coef_path_, self.intercept_path_ = predictor.path, predictor.intercepts
        if predictor.training is not None:
            self.X_fit_ = predictor.training
        self.region_, self._cache = predictor.region, predictor.cache
        self.n_iter_, n_outputs = predictor.intercepts.shape
        time, self.validation_scores_ = tuning.flow_time, tuning.scores
        has_tasks = isinstance(self.flow_time, str) and not is_classifier(self) and n_outputs > 1
        self.flow_time_ = np.full(n_outputs, time) if has_tasks or np.ndim(time) else time

    def _predictors(self) -> Members:
        check_is_fitted(self)
        steps = self.preprocess_, self.features_, self.kernel_
        kernel = self.degree_, self.coef0_, getattr(self, "gamma_", 1.0)
        fitted = self.int8_origin_, self.nuisances_, self.nuisance_pairs_
        design = Design(self._resources(), *steps, *kernel, self.channels_, *fitted)
        model = self.solver_ == "primal", self.coef_path_, self.intercept_path_
        usual = self.calibration_["usual_features"] if isinstance(self.calibration_, dict) else None
        training = getattr(self, "X_fit_", None)
        return [(1, Predictor(design, *model, training, usual, self._cache, self.region_))]

    def _shape_like_targets(self, columns: np.ndarray) -> np.ndarray:
        return columns
