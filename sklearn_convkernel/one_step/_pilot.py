"""Choosing the invariance, the windows and the whitening on a small share of the networks."""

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
from ..solvers._leave_out import LeaveOut
from ..solvers._problem import Problem
from ..training._copies import copies_in_gram
from ..training._set import TrainingSet
from ..whitening._transformer import ZCATransformer

# With an effort of 1: the runs of a network over a view that each image gets, and the most
# networks, past which the features cost more than they gain.
_RUNS = 2048
_MOST_NETWORKS = 768
_MOST_NETWORKS_ON_LARGE_IMAGES = 512
_LARGE_SIDE = 46
# Past this side the networks get fewer, so that the time grows only as the side does.
_FULL_BUDGET_SIDE = 96
_PILOT_SHARE = 1 / 8
_MOST_PILOT_IMAGES = 768
# Eight views and the maximum both need many networks, so the pilot underrates each by about this
# much R^2.
_ALLOWANCE = 0.005


class Choice(NamedTuple):
    invariance: str | None
    windows: tuple[str, ...]
    whiten: bool


@dataclass(frozen=True)
class Recipe:
    """Makes the steps for a choice. `layout` is their `image_shape` and `data_format`."""

    effort: float
    sides: tuple[int, ...]
    layout: dict[str, Any]

    def whitening(self, choice: Choice) -> ZCATransformer | None:
        return ZCATransformer(**self.layout) if choice.whiten else None

    def features(self, choice: Choice, share: float = 1) -> MyrtleRandomFeatures:
        """More views get fewer networks, so that no choice costs more than the same budget."""
        most = _MOST_NETWORKS if max(self.sides) < _LARGE_SIDE else _MOST_NETWORKS_ON_LARGE_IMAGES
        n_networks = share * self.effort * min(most, _RUNS // count_views(choice.invariance))
        n_networks *= min(1, _FULL_BUDGET_SIDE / math.sqrt(math.prod(self.sides)))
        width = len(window_names(choice.windows)) * int(anti_aliased_layout(self.sides)[-1])
        return MyrtleRandomFeatures(
            n_components=math.ceil(n_networks) * width,
            windows=choice.windows,
            invariance=choice.invariance,
            **self.layout,
        )


def pilot_sample(data: TrainingSet, seed: int) -> TrainingSet:
    rows = np.random.RandomState(seed).permutation(len(data))[:_MOST_PILOT_IMAGES]
    return data.subset(np.sort(rows))


@dataclass
class Pilot:
    """Scores choices on some of the training images. `settings` say where and how steps run."""

    recipe: Recipe
    data: TrainingSet
    seed: int
    settings: dict[str, Any]
    scores: dict[Choice, float] = field(default_factory=dict)
    _grams: dict[tuple[str | None, bool], dict[str, torch.Tensor]] = field(default_factory=dict)
    _whitened: np.ndarray | None = None

    def choose(self, options: dict[str, list[Any]]) -> Choice:
        """Settle one field after another. Each starts at its first option, which also wins ties."""
        best = Choice(**{name: values[0] for name, values in options.items()})
        open_fields = [name for name, values in options.items() if len(values) > 1]
        for name in progress(open_fields, "Pilot", self.settings["verbose"]):
            best = max((best._replace(**{name: value}) for value in options[name]), key=self._merit)
        return best

    def _merit(self, choice: Choice) -> float:
        score = self._score(choice)
        n_underrated = (choice.invariance == "dihedral") + ("max" in choice.windows)
        return score + _ALLOWANCE * n_underrated * (score > 0)

    def _score(self, choice: Choice) -> float:
        if choice not in self.scores:
            with full_precision(device := resolve_device(self.settings["device"])):
                by_window = self._grams_by_window(choice)
                gram = torch.stack([by_window[name] for name in choice.windows]).sum(dim=0)
                self.data = self.data.with_copies(partial(copies_in_gram, gram))
                leave_out = LeaveOut(Problem.of(self.data, device), self.data.related_rows())
                self.scores[choice] = leave_out.score(gram)
        return self.scores[choice]

    def _grams_by_window(self, choice: Choice) -> dict[str, torch.Tensor]:
        """One pass of the networks serves all the windows."""
        key = choice.invariance, choice.whiten
        if key not in self._grams:
            step = self.recipe.features(choice._replace(windows=(*WINDOW_COUNTS,)), _PILOT_SHARE)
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
        if self._whitened is None:
            step.set_params(device=self.settings["device"], verbose=False)
            self._whitened = step.fit_transform(self.data.X, self.data.y)
        return self._whitened


def _gram(rows: torch.Tensor) -> torch.Tensor:
    gram = rows.new_zeros(len(rows), len(rows))
    add_lower_gram(gram, rows)
    mirror_lower(gram)
    return gram
