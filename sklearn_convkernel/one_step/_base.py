"""The fit that the one-step classifier and regressor share."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn import config_context
from sklearn.base import is_classifier
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from .._pixels.axes import DATA_FORMATS, Axes
from .._pixels.channels import OUTLIERS, measure_channels, some_slices
from .._pixels.channels_mixin import trusted_pixels
from .._pixels.image_step import scaled_axes
from .._runtime.memory import other_way_out
from .._runtime.progress import Verbose
from .._sklearn.estimator import all_or_nothing, with_constructor
from .._sklearn.inputs import validate_samples
from .._sklearn.parameters import check_choice, check_number, draw_seed
from ..boosted._classifier import BoostedExpmKernelClassifier
from ..boosted._learner import Learner
from ..boosted._predictor import Members
from ..boosted._regressor import BoostedExpmKernelRegressor
from ..myrtle._views import INVARIANCES
from ..myrtle.features._windows import check_windows
from ..nuisances._pairs import check_nuisances
from ..solvers._boosting import Tuning
from ..training._merging import MOST_MERGED_ROWS, merged
from ..training._set import TrainingSet
from ._pilot import Pilot, pilot_sample
from ._recipes import ImageRecipe, VolumeRecipe
from ._stacking import pretrained_step, stack

_WINDOWS = [("mean", "quadrants", "max"), ("mean", "quadrants"), ("mean", "max"), ("mean",)]
# On features of unit length this RBF kernel is exp((cosine - 1) / 2). It gains half a point from
# some thousands of images on, and makes predicting slower.
_GAMMA = 0.25
_FEWEST_IMAGES_FOR_RBF = 8000
# On smaller images, a stride costs as much accuracy as fewer networks do.
_LEAST_SIDE_FOR_STRIDE = 112
_N_FOLDS = 5
# What a member knows of the samples and the labels, as if it had read them itself.
_SHARED = "n_features_in_", "input_shape_", "classes_", "multilabel_dtype_", "target_shape_"
_WAY_OUT = "Lower effort, set kernel='linear', or pass fewer or smaller images."


@with_constructor
class BaseConvKernel(Learner):
    effort: float = 1.0
    pretrained: Any = None
    nuisances: Any = "auto"
    invariance: str | None = "auto"
    windows: str | Sequence[str] = "auto"
    whiten: bool | str = "auto"
    outliers: str = "auto"
    stride: bool | str = "auto"
    kernel: str = "auto"
    spatial_dims: int | None = None
    keep_depth: bool | str = "auto"
    slabs: bool | str = "auto"
    image_shape: Sequence[int] | None = None
    data_format: str = "auto"
    device: str = "auto"
    n_jobs: int | None = None
    random_state: Any = None
    verbose: Verbose = "auto"

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        return tags

    @all_or_nothing
    @other_way_out(_WAY_OUT)
    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None) -> Self:
        """Run the pilot, and fit the model that it chooses on all the images.

        Parameters
        ----------
        X : array-like of shape (n_images, ...)
        y : array-like of shape (n_images,) or (n_images, n_outputs)
            The labels or the targets. For a classifier, a matrix of 0 and 1 is multi-label.
        sample_weight : array-like of shape (n_images,), default=None
            A weight of 2 counts an image twice, and 0 leaves it out.
        groups : array-like of shape (n_images,), default=None
            Images with the same value, such as tiles of one scene or images of one patient, are
            held out together.
        """
        self._check_parameters()
        given = self._given_rows(X, y, sample_weight, groups, _N_FOLDS)
        self._check_learnable(data := merged(given, MOST_MERGED_ROWS, is_kernel=False))
        data = self._coded(data)
        axes = Axes.of(data.X, self.image_shape, self.data_format, self.spatial_dims)
        layout = {"image_shape": self.image_shape, "data_format": axes.data_format}
        guest = pretrained_step(self.pretrained)
        kind = VolumeRecipe if axes.is_volume else ImageRecipe
        recipe = kind(self.effort, axes, layout, bool(self.nuisances))
        seed = draw_seed(self.random_state)

        pilot = Pilot(recipe, pilot_sample(data, seed), seed, self._resources())
        with config_context(transform_output="default"), trusted_pixels():
            choice = pilot.choose(self._options(axes.planes(data.X)))
        self.__dict__.update({f"{name}_": at for name, at in choice._asdict().items()})
        self.pilot_scores_ = [
            own._asdict() | {"score": at.score} for own, at in pilot.errors.items()
        ]
        del pilot  # It holds Gram matrices and whitened images.
        automatic = "rbf" if len(data) >= _FEWEST_IMAGES_FOR_RBF else "linear"
        self.kernel_ = automatic if self.kernel == "auto" else self.kernel

        steps: Any = {"preprocess": recipe.whitening(choice), "features": recipe.features(choice)}
        steps |= {"kernel": self.kernel_, "nuisances": self.nuisances}
        self.estimator_, own = self._member(data, given, seed, **steps)
        self.nuisances_ = self.estimator_.nuisances_
        self.pretrained_estimator_, self.member_weights_ = None, {"random": 1.0}
        if guest is None:
            self._assess_as(self.estimator_)
            return self
        member, other = self._member(
            own.data, given, seed, features=recipe.around(guest, choice), nuisances=self.nuisances_
        )
        weights, held_out = stack(data, own.held_out, other.held_out)
        self.member_weights_ = {"random": 1 - weights, "pretrained": weights}
        self.estimator_ = self.estimator_ if np.any(weights < 1) else None
        self.pretrained_estimator_ = member if np.any(weights) else None
        self._assess(data, held_out, None)
        return self

    def _member(
        self, data: TrainingSet, given: TrainingSet, seed: int, **steps: Any
    ) -> tuple[Any, Tuning]:
        member: Any = BoostedExpmKernelRegressor()
        if is_classifier(self):
            member = BoostedExpmKernelClassifier(class_weight=self.class_weight)
        member.set_params(gamma=_GAMMA, random_state=seed, **steps, **self._resources())
        vars(member).update({name: at for name, at in vars(self).items() if name in _SHARED})
        return member, member._learn(data, given.X, draw_seed(seed))

    def _predictors(self) -> Members:
        check_is_fitted(self)
        fitted, members = {"random": self.estimator_, "pretrained": self.pretrained_estimator_}, []
        for name, weight in self.member_weights_.items():
            if (member := fitted[name]) is not None:
                [(_, predictor)] = member._predictors()
                design = replace(predictor.design, settings=self._resources())
                members.append((weight, replace(predictor, design=design)))
        return members

    def _read(self, X: Any) -> np.ndarray:
        return validate_samples(self, X, reset=False)

    def _check_parameters(self) -> None:
        check_number("effort", self.effort)
        check_choice("invariance", self.invariance, ("auto", *INVARIANCES))
        for name in ("whiten", "stride", "keep_depth", "slabs"):
            check_choice(name, getattr(self, name), ("auto", True, False))
        check_choice("outliers", self.outliers, ("auto", *OUTLIERS))
        check_nuisances(self.nuisances)
        check_choice("kernel", self.kernel, ("auto", "linear", "rbf"))
        check_choice("spatial_dims", self.spatial_dims, (None, 2, 3))
        check_choice("data_format", self.data_format, DATA_FORMATS)

    def _options(self, planes: np.ndarray) -> dict[str, list[Any]]:
        """What the pilot may take for each field of a `Choice`. The first is the safe one."""
        (height, width), has_depth = planes.shape[-2:], planes.ndim == 5 and planes.shape[2] > 1
        axes = scaled_axes(planes, None) if planes.ndim == 4 else (0,)
        is_signal = min(height, width) == 1 or axes != (0,)
        is_large = planes.ndim == 4 and min(height, width) >= _LEAST_SIDE_FOR_STRIDE
        has_outliers = measure_channels(some_slices(planes), axes).share_with_outliers.any()
        options: dict[str, list[Any]] = {
            "keep_depth": [False, True] if has_depth else [False],
            "slabs": [False, True] if has_depth else [False],
            "outliers": [*OUTLIERS] if height * width > 1 and has_outliers else ["compress"],
            "stride": [False, True] if is_large else [False],
            "invariance": [None] if is_signal else [*INVARIANCES],
            "windows": _WINDOWS if height * width > 1 else [("mean",)],
            "whiten": [True, False] if height * width > 1 else [False],
        }
        for name in options:
            if not (isinstance(given := getattr(self, name), str) and given == "auto"):
                options[name] = [check_windows(given) if name == "windows" else given]
        return options
