"""Adding rounds to a fitted model."""

import warnings
from dataclasses import replace
from functools import partial
from inspect import isfunction
from typing import Any, NamedTuple

import numpy as np

from .._runtime.checkpoint import fingerprint
from .._runtime.device import to_tensor
from .._runtime.precision import full_precision
from .._sklearn.formats import Cache, neutral_additions
from .._sklearn.steps import affects_result, parameters_of, with_parameters
from ..design._design import STEPS
from ..design._spaces import PrimalSpace
from ..novelty._region import with_centres_of
from ..nuisances._pairs import check_nuisances
from ..solvers._batch_flow import FlowTime, as_flow_time
from ..solvers._batches import BatchSolver
from ..solvers._boosting import Tuning, boost, tune
from ..solvers._copy_search import copies_in_space
from ..solvers._journal import Journal
from ..training._merging import row_sketches
from ..training._set import TrainingSet
from ._blind import BlindSteps
from ._fit import begin_rounds, tune_afresh
from ._predictor import Predictor
from ._workspace import Settings, Workspace, build

# A change to one of these would change the meaning of the existing coefficients.
_FIXED = (*STEPS, "nuisances", "gamma", "degree", "coef0", "solver", "fit_intercept")
_WAY_OUT = "Set warm_start=False to begin again."
_MOST_CHECKED_ROWS = 2000
# A model with a lower held-out score is too weak to tell whether its features have changed.
_LEAST_TELLING_SCORE = 0.05


class Earlier(NamedTuple):
    """The model that a warm start builds on.

    `is_new` marks the rows that it has not seen, and `seen_rows` has the sketches of old and new
    ones. `share` is the part of those that is here now.
    """

    predictor: Predictor
    flow_time: FlowTime
    seed: int
    is_new: np.ndarray
    seen_rows: np.ndarray
    share: float
    has_same_data: bool
    lacks_a_class: bool

    @property
    def recalibrates(self) -> bool:
        """A few samples say less about the model's errors than all the earlier ones did."""
        return bool(self.share * (self.is_new.mean() or 1) >= 0.5) and not self.lacks_a_class

    def constrain(self, settings: Settings) -> Settings:
        """New coefficients must be of the old ones' kind, and dual ones for the same features."""
        old, job = self.predictor, replace(settings.job, has_rounds=True, extends_primal_model=True)
        if not old.is_primal:
            job = replace(job, solver="dual", int8=old.design.int8_origin is not None)
        # New samples move the model by their share of all that it has seen, and early stopping then
        # adds as many such rounds as help. At the full rate, a few would displace the many.
        given, n_earlier = settings.schedule, len(old.intercepts)
        rate = given.learning_rate * (self.share if given.early_stopping else 1)
        time = given.flow_time or self.flow_time
        schedule = replace(given, learning_rate=rate, flow_time=time, n_earlier=n_earlier)
        return replace(settings, job=job, schedule=schedule, nuisances=old.design.nuisances)

    def extend(
        self, settings: Settings, data: TrainingSet, journal: Journal
    ) -> tuple[Predictor, Tuning]:
        """`fit_member` for the earlier steps and the residuals, added to the earlier rounds."""
        old, schedule, blind = self.predictor, settings.schedule, BlindSteps(settings)
        samples = old.design.preprocessed(data.X, schedule.augments)
        with full_precision(old.design.device):
            work, solver = build(settings, old.design, samples, data)
            journal, dtype = begin_rounds(work, solver, schedule, journal)
            residuals = self._residual_solver(solver, data.X)
            is_unseen = self.is_new
            if is_unseen.any() and data.splits and schedule.needs_splits:
                data = data.with_copies(partial(copies_in_space, solver, data.seed))
                related = data.related_rows()
                is_unseen = ~np.isin(related, related[~self.is_new])
            if is_unseen.any():
                splits = [(train, held[is_unseen[held]]) for train, held in data.leak_free_splits()]
                unseen = replace(data, splits=[split for split in splits if len(split[1])])
                tuning = tune(residuals, schedule, unseen, journal)
            else:
                # A model cannot be scored on rows like those it has seen, so a new one stands in.
                tuning = tune_afresh(solver, blind, old.design, data, journal)
                n_new = tuning.n_rounds - schedule.n_earlier * self.has_same_data
                n_left = schedule.max_iter - schedule.n_earlier
                tuning = tuning._replace(n_rounds=np.clip(n_new, 0, n_left))
            if not np.any(tuning.n_rounds):
                return self._finished(work, blind, old, tuning)
            model = boost(residuals, schedule, tuning, dtype, journal)
            new = work.predictor(*model, dtype is not None, data)
        if new.training is not None and data.places is not None:
            new.training[data.places < 0] = old.training[data.places < 0]
        path = np.concatenate([old.path, old.path[:, -1:] + new.path], axis=1, dtype=old.path.dtype)
        intercepts = np.concatenate([old.intercepts, old.intercepts[-1] + new.intercepts])
        return self._finished(work, blind, replace(new, path=path, intercepts=intercepts), tuning)

    def _finished(
        self, work: Workspace, blind: BlindSteps, new: Predictor, tuning: Tuning
    ) -> tuple[Predictor, Tuning]:
        """The region holds the samples of every fit, on the scale of those that calibrate."""
        old = self.predictor.region
        if not (tuning.held_out and (self.recalibrates or (old and self.is_new.any()))):
            return replace(new, region=old), tuning
        with full_precision(new.design.device):
            new = replace(new, cache=Cache()) if new is self.predictor else new
            new, tuning = blind.rescaled(*work.with_region(new, tuning))
        if not self.recalibrates:
            new = replace(new, region=with_centres_of(old, new.region))
        elif self.share < 1:
            new = replace(new, region=with_centres_of(new.region, old))
        return new, tuning

    def _residual_solver(self, solver: BatchSolver, samples: np.ndarray) -> BatchSolver:
        old, space, targets = self.predictor, solver.space, solver.problem.targets
        if isinstance(space, PrimalSpace) and old.is_primal:
            # With augmentation the outputs differ from round to round, so the space adds them.
            outputs = old.intercepts[-1:] + space.features.at_origin(old.path[:, -1:], True)
            space = replace(space, base=old.path[:, -1])
        else:
            outputs = old.outputs(samples)[:, 0]
        known = to_tensor(outputs, targets.device, np.float64).expand_as(targets)
        problem = solver.problem._replace(targets=targets - known)
        return replace(solver, space=space, problem=problem, known=known)


def summary(data: TrainingSet) -> dict[str, Any]:
    """Enough to recognise these rows again: a sketch of each, and hashes of the rest."""
    sketches = row_sketches(data.X)
    order = np.lexsort([*data.targets.T, data.weights, sketches])
    whole = np.column_stack([sketches, data.weights, data.targets])[order]
    return {"rows": np.unique(sketches), "y": fingerprint(data.targets), "all": fingerprint(whole)}


def has_same_rows(previous: Any, data: TrainingSet) -> bool:
    before = previous.data_summary_
    return not before or np.array_equal(before["rows"], np.unique(row_sketches(data.X)))


def earlier_fit(model: Any, previous: Any, data: TrainingSet, given_X: Any) -> Earlier | None:
    """What `model` builds on of `previous`, its own earlier state; None if it begins again."""
    # Format 1 has no summary. As then, the data is taken to be the same.
    now, before = model.data_summary_, previous.data_summary_ or model.data_summary_
    is_new = ~np.isin(row_sketches(data.X), before["rows"])
    seen = np.union1d(now["rows"], before["rows"])
    share = len(now["rows"]) / len(seen)
    is_one_solve = len(data.X) <= model.batch_size and model.augment is None
    if is_one_solve and not previous.has_rounds_ and has_same_rows(previous, data):
        known_X = getattr(previous, "X_fingerprint_", "")
        if not previous.data_summary_ and known_X != fingerprint(given_X):
            _warn(
                "This model is one solve by an earlier release, and has no record of its samples, "
                "so the warm start replaces it. To keep what it learned, pass its samples too."
            )
        return None
    _check_continues(model, previous, given_X)
    _renew_step_settings(previous)
    [(_, predictor)] = previous._predictors()
    may_be_redrawn = data.X.ndim == 2 and (is_new.any() or not previous.data_summary_)
    if may_be_redrawn and _has_lost_its_features(previous, predictor, data):
        same_y = bool(previous.data_summary_) and before["y"] == now["y"]
        outcome = "The fit begins again" if same_y else "The new rounds must undo the old ones"
        _warn(
            "The fitted rounds predict nothing on this X, so its columns seem to be other features "
            f"than before, as when a Pipeline fits its earlier steps again. {outcome}. To keep "
            "those steps, nest them with preprocess= and features=, or use a FrozenEstimator."
        )
        if same_y:
            return None
    if model.max_iter == previous.n_iter_:
        _warn(
            f"The model has max_iter={model.max_iter} rounds already, so this warm start learns "
            f"nothing. Raise max_iter. {_WAY_OUT}"
        )
    time, has_same_data = as_flow_time(previous.flow_time_), before["all"] == now["all"]
    lacks = data.stratifies and len(np.unique(data.y)) < len(model.classes_) and not has_same_data
    return Earlier(predictor, time, previous.seed_, is_new, seen, share, has_same_data, lacks)


def _check_continues(model: Any, previous: Any, samples: np.ndarray) -> None:
    """Refuse a warm start whose new rounds could not be added to the old ones."""
    now, before = model.parameters_, previous.parameters_
    # A model of an older format has no record of the parameters that were added since.
    before = {name: now[name] for name in now.keys() & neutral_additions(model)} | before
    fixed = (name for name in sorted(now | before) if name.partition("__")[0] in _FIXED)
    changed = [name for name in fixed if now.get(name) != before.get(name)]
    # Two functions can have one name, as all lambdas do.
    pairs = ((name, getattr(model, name), getattr(previous, f"{name}_")) for name in STEPS)
    changed = changed or [name for name, new, old in pairs if _functions(new) != _functions(old)]
    if [*filter(isfunction, check_nuisances(model.nuisances))] != [
        *filter(isfunction, previous.nuisances_)
    ]:
        changed = changed or ["nuisances"]
    changed += [
        what
        for name, what in (
            ("input_shape_", "the shape of a sample"),
            ("feature_names_in_", "the columns of X"),
            ("classes_", "the set of classes"),
            ("multilabel_dtype_", "the kind of labels"),
            ("target_shape_", "the shape of a target"),
        )
        if hasattr(model, name)
        and hasattr(previous, name)
        and not np.array_equal(getattr(model, name), getattr(previous, name))
    ]
    if previous.solver_ == "dual" and fingerprint(samples) != previous.X_fingerprint_:
        changed.append("X, on whose rows a dual model is built")
    if previous.solver_ == "dual" and model.augment is not None:
        changed.append("augment, which needs a primal model")
    if changed:
        raise ValueError(f"A warm start cannot follow a change of {', '.join(changed)}. {_WAY_OUT}")
    if model.max_iter < previous.n_iter_:
        raise ValueError(
            f"max_iter={model.max_iter} counts the {previous.n_iter_} rounds that the model has "
            f"already, so raise it. {_WAY_OUT}"
        )


def _has_lost_its_features(previous: Any, predictor: Predictor, data: TrainingSet) -> bool:
    """Whether the slope of the targets on the old outputs is significantly below 1."""
    if max(previous.validation_scores_, default=1) < _LEAST_TELLING_SCORE:
        return False
    rows = slice(None, None, -(-len(data.X) // _MOST_CHECKED_ROWS))
    outputs, targets = predictor.outputs(data.X[rows])[:, 0], data.targets[rows]
    outputs, targets = outputs - outputs.mean(axis=0), targets - targets.mean(axis=0)
    if len(outputs) < 10 or not (length := np.linalg.norm(outputs)) or not targets.any():
        return False
    standard_error = targets.std() / length
    return bool(abs(np.vdot(outputs, targets)) / length**2 + 3 * standard_error < 0.6)


def _renew_step_settings(previous: Any) -> None:
    """Give each fitted step the settings that its parameter now has, such as another device."""
    for name in STEPS:
        fitted = getattr(previous, f"{name}_")
        changed = {
            setting: value
            for setting, value in parameters_of(getattr(previous, name)).items()
            if not affects_result(setting) and value != fitted.get_params()[setting]
        }
        setattr(previous, f"{name}_", with_parameters(fitted, changed))


def _functions(step: Any) -> list[Any]:
    if hasattr(step, "get_params") or hasattr(step, "iter_blocks"):
        return list(filter(isfunction, parameters_of(step).values()))
    return [step]


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=7)
