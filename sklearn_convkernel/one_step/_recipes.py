"""From a choice of the pilot to the steps of a model, within a budget of networks."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .._pixels.axes import Axes
from ..myrtle._layout import anti_aliased_layout
from ..myrtle._views import count_views
from ..myrtle.features._features import MyrtleRandomFeatures
from ..myrtle.features._windows import window_names
from ..volumes._features import VolumeFeatures
from ..volumes._views import N_SLABS
from ..volumes._views import count_views as count_slab_views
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


class Choice(NamedTuple):
    invariance: str | None
    windows: tuple[str, ...]
    whiten: bool
    outliers: str
    keep_depth: bool = False
    slabs: bool = False
    stride: bool = False


@dataclass(frozen=True)
class ImageRecipe:
    """`layout` is the steps' `image_shape` and `data_format`."""

    effort: float
    axes: Axes
    layout: dict[str, Any]
    has_nuisances: bool

    def whitening(self, choice: Choice) -> ZCATransformer | None:
        return ZCATransformer(outliers=choice.outliers, **self.layout) if choice.whiten else None

    def features(self, choice: Choice, is_pilot: bool = False) -> Any:
        networks = self._networks(choice, is_pilot, count_views(choice.invariance))
        return networks.set_params(**self.layout)

    def around(self, step: Any, choice: Choice) -> Any:
        """A step for images, as one for these samples."""
        return step.set_params(**{name: at for name, at in self.layout.items() if at is not None})

    def _networks(self, choice: Choice, is_pilot: bool, n_views: float) -> MyrtleRandomFeatures:
        """More views get fewer networks, so that no choice costs more than the same budget."""
        sides = self.axes.planes_shape[-2:]
        n_runs, most = _BUDGET_BESIDE_NUISANCES if self.has_nuisances and not is_pilot else _BUDGET
        most = most if max(sides) < _LARGE_SIDE else _MOST_NETWORKS_ON_LARGE_IMAGES
        effort = self.effort * min(1, _FULL_BUDGET_SIDE / math.sqrt(math.prod(sides)))
        if is_pilot:
            effort = min(effort, max(_PILOT_SHARE * effort, _LEAST_PILOT_EFFORT))
        layout = anti_aliased_layout(sides, choice.stride)
        width = len(window_names(choice.windows)) * int(layout[-1])
        networks = MyrtleRandomFeatures(
            n_components=math.ceil(effort * min(most, n_runs // max(1, n_views))) * width,
            windows=choice.windows,
            invariance=choice.invariance,
            outliers=choice.outliers,
        )
        return (
            networks.set_params(architecture=layout, filters="adapted")
            if choice.stride
            else networks
        )


class VolumeRecipe(ImageRecipe):
    def whitening(self, choice: Choice) -> None:
        """The views are whitened, and not the volumes."""

    def features(self, choice: Choice, is_pilot: bool = False) -> Any:
        (_, *sides), n_mirrors = self.axes.planes_shape, count_views(choice.invariance)
        # Each view costs by its area, and the side views are at most mirrored.
        mirrors = np.array([n_mirrors, *[min(2, n_mirrors)] * 2])
        n_slabs = N_SLABS if choice.slabs else 1
        counts = np.array([count_slab_views(side, n_slabs) for side in sides])
        networks = self._networks(choice, is_pilot, np.sum(mirrors * counts * sides[0] / sides))
        whitening = ZCATransformer(outliers=choice.outliers) if choice.whiten else None
        return self.around(networks, choice).set_params(preprocess=whitening)

    def around(self, step: Any, choice: Choice) -> Any:
        views: Any = {"n_slabs": N_SLABS if choice.slabs else 1, "extremes": choice.slabs}
        return VolumeFeatures(step, keep_depth=choice.keep_depth, **views, **self.layout)
