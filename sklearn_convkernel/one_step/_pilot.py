"""Choosing the outliers, invariance, windows and whitening on a small share of the networks."""

import math
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch

from .._runtime.device import resolve_device, to_tensor
from .._runtime.precision import full_precision
from .._runtime.products import add_lower_gram, mirror_lower
from .._runtime.progress import progress
from ..myrtle._layout import anti_aliased_layout
from ..myrtle._views import count_views
from ..myrtle.features._features import MyrtleRandomFeatures
from ..myrtle.features._windows import WINDOW_COUNTS, window_names
from ..solvers._leave_out import Errors, LeaveOut
from ..training._copies import copies_in_gram
from ..training._set import TrainingSet
from ..whitening._transformer import ZCATransformer

# With an effort of 1: the runs of a network over a view that each image gets, and the most
# networks, past which the features cost more than they gain.
_BUDGET = 2048, 768
# Changed images gain more than networks do, so they get a part of that budget. The fewer
# networks also keep a model of ten classes under 3 MB.
_BUDGET_BESIDE_NUISANCES = 1792, 688
_MOST_NETWORKS_ON_LARGE_IMAGES = 512
_LARGE_SIDE = 46
# Past this side the networks get fewer, so that the time grows only as the side does.
_FULL_BUDGET_SIDE = 96
# With less effort, a pilot would have too few networks to see a small mark.
_PILOT_SHARE, _LEAST_PILOT_EFFORT = 1 / 8, 1 / 24
_MOST_PILOT_IMAGES = 768
# Eight views and the maximum both need many networks, so the pilot underrates each by about this
# much R^2.
_ALLOWANCE = 0.005
# The R^2 that one of several targets may lose to the others.
_MOST_TARGET_LOSS = 0.05


class Choice(NamedTuple):
    invariance: str | None
    windows: tuple[str, ...]
    whiten: bool
    outliers: str


@dataclass(frozen=True)
class Recipe:
    """Makes the steps for a choice. `layout` is their `image_shape` and `data_format`."""

    effort: float
    sides: tuple[int, ...]
    layout: dict[str, Any]
    has_nuisances: bool

    def whitening(self, choice: Choice) -> ZCATransformer | None:
        return ZCATransformer(outliers=choice.outliers, **self.layout) if choice.whiten else None

    def features(self, choice: Choice, is_pilot: bool = False) -> MyrtleRandomFeatures:
        """More views get fewer networks, so that no choice costs more than the same budget."""
        n_runs, most = _BUDGET_BESIDE_NUISANCES if self.has_nuisances and not is_pilot else _BUDGET
        most = most if max(self.sides) < _LARGE_SIDE else _MOST_NETWORKS_ON_LARGE_IMAGES
        effort = self.effort * min(1, _FULL_BUDGET_SIDE / math.sqrt(math.prod(self.sides)))
        if is_pilot:
            effort = min(effort, max(_PILOT_SHARE * effort, _LEAST_PILOT_EFFORT))
        n_networks = effort * min(most, n_runs // count_views(choice.invariance))
        width = len(window_names(choice.windows)) * int(anti_aliased_layout(self.sides)[-1])
        return MyrtleRandomFeatures(
            n_components=math.ceil(n_networks) * width,
            windows=choice.windows,
            invariance=choice.invariance,
            outliers=choice.outliers,
            **self.layout,
        )


def pilot_sample(data: TrainingSet, seed: int) -> TrainingSet:
    return data.subset(data.sample_rows(_MOST_PILOT_IMAGES, seed))


@dataclass
class Pilot:
    """Scores choices on some of the training images. `settings` say where and how steps run."""

    recipe: Recipe
    data: TrainingSet
    seed: int
    settings: dict[str, Any]
    errors: dict[Choice, Errors] = field(default_factory=dict)
    _grams: dict[Choice, dict[str, torch.Tensor]] = field(default_factory=dict)
    _whitened: dict[str, np.ndarray] = field(default_factory=dict)

    def choose(self, options: dict[str, list[Any]]) -> Choice:
        """Settle one field after another. Each stays at its first option unless another wins."""
        best = Choice(**{name: values[0] for name, values in options.items()})
        open_fields = [name for name, values in options.items() if len(values) > 1]
        for name in progress(open_fields, "Pilot", self.settings["verbose"]):
            safe, others = best, [best._replace(**{name: value}) for value in options[name][1:]]
            best = max((at for at in others if self._wins(at, safe)), key=self._merit, default=safe)
        return best

    def _wins(self, choice: Choice, safe: Choice) -> bool:
        """On evidence, and not by giving up a class."""
        usual, own = self._errors(safe), self._errors(choice)
        margin = _allowance(safe) - _allowance(choice)
        has_evidence = own.score > 0 and bool(own.null.any()) and own.beats(usual, margin)
        return has_evidence and not own.gives_up_an_output(usual, _MOST_TARGET_LOSS)

    def _merit(self, choice: Choice) -> float:
        return self._errors(choice).score + _allowance(choice)

    def _errors(self, choice: Choice) -> Errors:
        if choice not in self.errors:
            with full_precision(device := resolve_device(self.settings["device"])):
                by_window = self._grams_by_window(choice)
                gram = torch.stack([by_window[name] for name in choice.windows]).sum(dim=0)
                self.data = self.data.with_copies(partial(copies_in_gram, gram))
                self.errors[choice] = LeaveOut.of(self.data, device).errors(gram)
        return self.errors[choice]

    def _grams_by_window(self, choice: Choice) -> dict[str, torch.Tensor]:
        """One pass of the networks serves all the windows."""
        key = choice._replace(windows=())
        if key not in self._grams:
            step = self.recipe.features(choice._replace(windows=(*WINDOW_COUNTS,)), is_pilot=True)
            step.set_params(device=self.settings["device"], verbose=False, random_state=self.seed)
            features = step.fit_transform(self._images(choice), self.data.y)
            names = window_names(step.windows_)
            values = to_tensor(features, resolve_device(self.settings["device"]), np.float32)
            values = values.view(len(values), step.n_networks_, len(names), -1)
            self._grams[key] = {
                name: _gram(values[:, :, list(places)].flatten(1))
                for name, places in groupby(range(len(names)), names.__getitem__)
            }
        return self._grams[key]

    def _images(self, choice: Choice) -> np.ndarray:
        if (step := self.recipe.whitening(choice)) is None:
            return self.data.X
        if choice.outliers not in self._whitened:
            step.set_params(device=self.settings["device"], verbose=False)
            self._whitened[choice.outliers] = step.fit_transform(self.data.X, self.data.y)
        return self._whitened[choice.outliers]


def _allowance(choice: Choice) -> float:
    return _ALLOWANCE * ((choice.invariance == "dihedral") + ("max" in choice.windows))


def _gram(rows: torch.Tensor) -> torch.Tensor:
    gram = rows.new_zeros(len(rows), len(rows))
    add_lower_gram(gram, rows)
    mirror_lower(gram)
    return gram
