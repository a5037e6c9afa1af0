"""Choosing the settings that are left open, on a small share of the networks and of the images."""

from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch

from .._runtime.device import resolve_device, to_tensor
from .._runtime.precision import full_precision
from .._runtime.products import add_lower_gram, mirror_lower
from .._runtime.progress import progress
from ..myrtle.features._windows import WINDOW_COUNTS
from ..solvers._leave_out import Errors, LeaveOut
from ..training._copies import copies_in_gram
from ..training._set import TrainingSet
from ..volumes._features import DEPTH
from ._recipes import Choice, ImageRecipe

# The depth of a small object shows only in slabs, so those two are tried together.
_STAGES = (
    ("keep_depth", "slabs"),
    ("outliers",),
    ("stride",),
    ("invariance",),
    ("windows",),
    ("whiten",),
)
# With fewer, it misses the worth of eight views.
_MOST_PILOT_IMAGES = 768
# Eight views and the maximum both need many networks, so the pilot underrates each by about this
# much R^2.
_ALLOWANCE = 0.005
# Objects that happen to lie at one depth are a little easier to tell there. To count, depth must
# add this much R^2.
_LEAST_GAIN_OF_DEPTH = 0.1
# A stride saves two thirds of the time. Fewer networks would lose more R^2 than this for that.
# It may not add more than a share to the squared error either.
_WORTH_OF_STRIDE, _SHARE_FOR_STRIDE = 0.03, 0.1
# The R^2 that one of several targets may lose to the others.
_MOST_TARGET_LOSS = 0.05


def pilot_sample(data: TrainingSet, seed: int) -> TrainingSet:
    return data.subset(data.sample_rows(_MOST_PILOT_IMAGES, seed))


@dataclass
class Pilot:
    """Scores choices on some of the training images. `settings` say where and how steps run."""

    recipe: ImageRecipe
    data: TrainingSet
    seed: int
    settings: dict[str, Any]
    errors: dict[Choice, Errors] = field(default_factory=dict)
    _grams: dict[Choice, dict[str, torch.Tensor]] = field(default_factory=dict)
    _whitened: dict[str, np.ndarray] = field(default_factory=dict)

    def choose(self, options: dict[str, list[Any]]) -> Choice:
        """Settle one stage after another. A field stays at its first option unless another wins."""
        best = Choice(**{name: values[0] for name, values in options.items()})
        stages = [names for names in _STAGES if any(options[name][1:] for name in names)]
        for names in progress(stages, "Pilot", self.settings["verbose"]):
            settings = (
                zip(names, at, strict=True) for at in product(*map(options.__getitem__, names))
            )
            safe, *others = (best._replace(**dict(own)) for own in settings)
            best = max((at for at in others if self._wins(at, safe)), key=self._merit, default=safe)
        return best

    def _wins(self, choice: Choice, safe: Choice) -> bool:
        """On evidence, and not by giving up a class."""
        usual, own = self._errors(safe), self._errors(choice)
        margin = _allowance(safe) - _allowance(choice)
        if choice.stride != safe.stride:
            margin -= min(_WORTH_OF_STRIDE, _SHARE_FOR_STRIDE * (1 - usual.score))
        has_evidence = own.score > 0 and bool(own.null.any()) and own.beats(usual, margin)
        return has_evidence and not own.gives_up_an_output(usual, _MOST_TARGET_LOSS)

    def _merit(self, choice: Choice) -> float:
        return self._errors(choice).score + _allowance(choice)

    def _errors(self, choice: Choice) -> Errors:
        if choice not in self.errors:
            with full_precision(device := resolve_device(self.settings["device"])):
                by_window = self._grams_by_window(choice)
                kinds = [*choice.windows, *[DEPTH] * choice.keep_depth]
                gram = torch.stack([at for name, at in by_window.items() if name in kinds]).sum(0)
                self.data = self.data.with_copies(partial(copies_in_gram, gram))
                self.errors[choice] = LeaveOut.of(self.data, device).errors(gram)
        return self.errors[choice]

    def _grams_by_window(self, choice: Choice) -> dict[str, torch.Tensor]:
        """One pass of the networks serves all the windows, and the depth."""
        key = choice._replace(windows=(*WINDOW_COUNTS,), keep_depth=self.recipe.axes.is_volume)
        if key not in self._grams:
            step = self.recipe.features(key, is_pilot=True)
            step.set_params(device=self.settings["device"], verbose=False, random_state=self.seed)
            features = step.fit_transform(self._images(choice), self.data.y)
            values = to_tensor(features, resolve_device(self.settings["device"]), np.float32)
            kinds = step._kinds_of_columns()
            self._grams[key] = {
                name: _gram(values[:, np.flatnonzero(kinds == name)]) for name in np.unique(kinds)
            }
        return self._grams[key]

    def _images(self, choice: Choice) -> np.ndarray:
        if (step := self.recipe.whitening(choice)) is None:
            return self.data.X
        if choice.outliers not in self._whitened:
            step.set_params(device=self.settings["device"], verbose=False)
            self._whitened[choice.outliers] = step.fit_transform(
                np.asarray(self.data.X), self.data.y
            )
        return self._whitened[choice.outliers]


def _allowance(choice: Choice) -> float:
    n_underrated = (choice.invariance == "dihedral") + ("max" in choice.windows)
    return _ALLOWANCE * n_underrated - _LEAST_GAIN_OF_DEPTH * choice.keep_depth


def _gram(rows: torch.Tensor) -> torch.Tensor:
    gram = rows.new_zeros(len(rows), len(rows))
    add_lower_gram(gram, rows)
    mirror_lower(gram)
    return gram
