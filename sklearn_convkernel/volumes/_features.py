"""The VolumeFeatures estimator."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.base import clone
from sklearn.utils.validation import check_is_fitted

from .._pixels.axes import Axes
from .._pixels.channels import some_slices
from .._pixels.channels_mixin import trusted_pixels
from .._pixels.image_step import ImageStep
from .._runtime.device import float_dtype, resolve_device, to_numpy, to_tensor
from .._runtime.lazy import LazyRows, Samples
from .._runtime.memory import HOST, require_memory, spans
from .._runtime.progress import Verbose, progress
from .._sklearn.estimator import all_or_nothing, public
from .._sklearn.parameters import (
    check_choice,
    check_integer,
    check_n_jobs,
    check_transformer,
    check_verbose,
    draw_seed,
)
from .._sklearn.steps import parameters_of
from ..design._sources import Source
from ..myrtle.features._features import MyrtleRandomFeatures
from ..myrtle.features._scaling import FOR_ADAPTED, means_and_scales, sample_rows
from ..myrtle.features._windows import WINDOW_COUNTS, check_windows, window_names
from ._module import PooledViews
from ._views import N_SLABS, count_views, views_along

DEPTH = "depth"

_VOXELS_AT_ONCE, _MOST_VOLUMES_AT_ONCE = 2**23, 256
_VIEWS_TO_FIT = 128
_DEFAULT_NETWORKS = 96


@public
class VolumeFeatures(ImageStep):
    """Features of volumes, from those of their projections along each of the three axes.

    The whole volume and each of some slabs becomes an image, whose channels are the mean, the
    maximum and the minimum along the axis. The slabs' features are pooled by their mean and their
    maximum, so it does not matter in which slab an object lies. Each axis has its own fit of the
    steps, so the slices may be any distance apart. Labels play no part.

    Volumes are `(n, d, h, w)`, `(n, d, h, w, c)` or `(n, c, d, h, w)`, and are read a few at a
    time. Their voxels may be NaN or masked.

    Parameters
    ----------
    features : transformer, default=None
        Gives the features of images `(n, channels, height, width)`. None is a
        `MyrtleRandomFeatures` of 96 networks with all its windows. Its `invariance` is that of the
        volume under the same changes of each slice.
    preprocess : transformer, default=None
        Applied to those images first, as a `ZCATransformer` would be.
    n_slabs : int, default=6
        The slabs along each axis. With 1, only the whole volume is projected.
    extremes : bool, default=True
        False projects only the mean, in which thin or small things are faint.
    keep_depth : bool, default=False
        Add features that tell how deep an object lies.
    image_shape : tuple of int, default=None
        For flat rows, the argument of `row.reshape`. Without it, a row of up to 32 values is
        one voxel with that many channels, and a wider row is refused.
    data_format : {"auto", "channels_first", "channels_last"}, default="auto"
        For five axes. "auto" takes as channels the one end axis that has size 1, 3 or 4, or lies
        beside square slices, or else the last axis. It raises if that is the longer end, unless
        both rules name it.
    device : str, default="auto"
        "cpu", "cuda" or "cuda:<n>", for the steps. "auto" is CUDA where there is one.
    n_jobs : int, default=None
        Passed on to the steps.
    random_state : int, RandomState instance or None, default=None
        Seeds the steps that have no seed of their own.
    verbose : bool or "auto", default="auto"
        Show a progress bar. "auto" does so for long work in a terminal or a notebook.

    Attributes
    ----------
    steps_ : list of list
        The fitted steps of each axis. Volumes of one slice have only those of the depth.
    n_slabs_, extremes_, keep_depth_
        As they were in `fit`.
    sides_are_alike_ : bool
        Whether the features along the height and the width are added, for dihedral invariance.
    channels_ : dict
        Statistics of each channel, from some slices: its "mean", which missing voxels get, and its
        "scale".
    mean_, scale_ : ndarray of shape (n_features,)
        What is taken off each feature, and what it is then divided by.
    n_features_out_ : int
        The number of features.
    input_shape_ : tuple of int
        The shape of a sample as it was given to `fit`.
    image_shape_ : tuple of int
        That sample's channels, the rows of all its slices, and its width.
    axes_ : tuple
        Its shape once unfolded, its channel axis or None, and its number of axes in space.
    n_features_in_ : int
        The number of values in a sample.

    Examples
    --------
    >>> import numpy as np
    >>> from sklearn_convkernel import VolumeFeatures
    >>> stacks = np.random.default_rng(0).random((5, 8, 16, 16))
    >>> VolumeFeatures(random_state=0).fit_transform(stacks).shape
    (5, 23040)
    """

    reads_in_parts, learns_from_labels, _hands_settings_on = True, False, True
    spatial_dims: ClassVar = 3

    def __init__(
        self,
        features: Any = None,
        *,
        preprocess: Any = None,
        n_slabs: int = N_SLABS,
        extremes: bool = True,
        keep_depth: bool = False,
        image_shape: Sequence[int] | None = None,
        data_format: str = "auto",
        device: str = "auto",
        n_jobs: int | None = None,
        random_state: Any = None,
        verbose: Verbose = "auto",
    ) -> None:
        self.features = features
        self.preprocess = preprocess
        self.n_slabs = n_slabs
        self.extremes = extremes
        self.keep_depth = keep_depth
        self.image_shape = image_shape
        self.data_format = data_format
        self.device = device
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    @all_or_nothing
    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit the steps on the views of some volumes, and learn the scales of the features.

        Parameters
        ----------
        X : array-like of shape (n_volumes, ...)
        y : ignored
        """
        self._check_parameters()
        tall, seed = self._fit_shapes(X, y)[1], draw_seed(self.random_state)
        tall = LazyRows.of(tall, np.asarray)
        self._fit_channels(LazyRows.of(np.arange(len(tall)), partial(self._slices_of, tall)), (0,))
        self.n_slabs_, self.keep_depth_ = int(self.n_slabs), bool(self.keep_depth)
        self.extremes_ = bool(self.extremes)
        self.mean_, self.scale_, self.sides_are_alike_ = np.zeros(1), np.ones(1), False
        with trusted_pixels():
            count = max(
                16, _VIEWS_TO_FIT // count_views(Axes(*self.axes_).planes_shape[1], self.n_slabs_)
            )
            self._fit_steps(tall[sample_rows(len(tall), count, seed)], seed)
        sample = tall[sample_rows(len(tall), FOR_ADAPTED.n_images, seed)]
        features = torch.cat([values for _, values in self._run(sample, verbose=False)])
        self.mean_, self.scale_ = np.array(means_and_scales([features], FOR_ADAPTED.floor), "f4")
        self.n_features_out_ = len(self.mean_)
        return self

    def transform(self, X: Any) -> np.ndarray:
        """Compute the features of the volumes.

        Parameters
        ----------
        X : array-like of shape (n_volumes, ...)

        Returns
        -------
        features : ndarray of shape (n_volumes, n_features)
        """
        tall = self._read_images(X)
        shape, dtype = (len(tall), self.n_features_out_), float_dtype(tall)
        what = f"{shape[1]:,} features of {shape[0]:,} volumes"
        require_memory(math.prod(shape) * dtype.itemsize, HOST, what, "Pass fewer at a time.")
        features = np.empty(shape, dtype)
        for rows, values in self._run(tall, self.verbose):
            features[rows] = to_numpy(values)
        return features

    def iter_blocks(self, X: Any) -> Iterator[np.ndarray]:
        """Yield `transform(X)` as one block, since each pass would project the volumes again.

        Parameters
        ----------
        X : array-like of shape (n_volumes, ...)

        Yields
        ------
        block : ndarray of shape (n_volumes, n_features)
        """
        yield self.transform(X)

    def to_torch(self, exportable: bool = True) -> torch.nn.Module:
        """`transform` as a torch module of float tensors, which can be differentiated.

        Parameters
        ----------
        exportable : bool, default=True
            Passed on to the steps, which each need a `to_torch` of their own.

        Returns
        -------
        module : torch.nn.Module
        """
        check_is_fitted(self)
        chains = torch.nn.ModuleList()
        for steps in self.steps_:
            modules: Any = [self._source(step).to_torch(exportable) for step in steps]
            if None in modules:
                name = type(steps[modules.index(None)]).__name__
                raise ValueError(f"{name} has no to_torch method, which each step needs for this.")
            chains.append(torch.nn.Sequential(*modules, torch.nn.Flatten()))
        return PooledViews(self, chains)

    def _check_parameters(self) -> None:
        check_integer("n_slabs", self.n_slabs, 1)
        check_choice("extremes", self.extremes, (True, False))
        check_choice("keep_depth", self.keep_depth, (True, False))
        check_n_jobs(self.n_jobs)
        check_verbose(self.verbose)
        resolve_device(self.device)
        for name in ("preprocess", "features"):
            if (step := getattr(self, name)) is not None:
                check_transformer(name, step)

    def _fit_steps(self, tall: Samples, seed: int) -> None:
        width = 8 * len(window_names((*WINDOW_COUNTS,)))
        top = self.features
        if top is None:
            top = MyrtleRandomFeatures(
                n_components=_DEFAULT_NETWORKS * width, windows=(*WINDOW_COUNTS,)
            )
        _, depth, *sides = Axes(*self.axes_).planes_shape
        is_square, reader = sides[0] == sides[1], self._module([])
        self.steps_: list[list[Any]] = []
        for axis in range(1 if depth == 1 else 2 if is_square else 3):
            parts = (reader.volumes(samples) for _, samples in self._parts(tall))
            views = to_numpy(
                torch.cat(
                    [views_along(part, axis, self.n_slabs_, self.extremes_) for part in parts]
                )
            )
            self.steps_.append([])
            for step in (self.preprocess, _for_sides(top, self.keep_depth_) if axis else top):
                if step is not None:
                    views = (
                        self._source(self.steps_[-1][0]).transform(views)
                        if self.steps_[-1]
                        else views
                    )
                    fitted = self._source(_channels_first(step)).fit(views, None, seed, np.ones(1))
                    self.steps_[-1].append(fitted)
        if depth > 1 and is_square:
            self.steps_.append(self.steps_[1])
            self.sides_are_alike_ = getattr(top, "invariance", None) == "dihedral"

    def _run(self, tall: Samples, verbose: Verbose) -> Iterator[tuple[slice, torch.Tensor]]:
        module = self._module([partial(self._of_views, steps) for steps in self.steps_])
        for rows, samples in progress(
            self._parts(tall), "Volumes", verbose, len(self._spans(tall))
        ):
            with trusted_pixels():
                features = module(samples)
            yield rows, features

    def _module(self, of_views: Any) -> PooledViews:
        """For the tall images that this class reads, whose channels come first."""
        module = PooledViews(self, of_views).to(HOST)
        module.axes = Axes(module.axes.planes_shape, 0, 3)
        return module

    def _of_views(self, steps: list[Any], views: torch.Tensor) -> torch.Tensor:
        values = to_numpy(views)
        for step in steps:
            values = self._source(step).transform(values)
        return to_tensor(values, HOST, np.float32).flatten(1)

    def _spans(self, tall: Samples) -> list[slice]:
        return spans(len(tall), min(_MOST_VOLUMES_AT_ONCE, _VOXELS_AT_ONCE // self.n_features_in_))

    def _parts(self, tall: Samples) -> Iterator[tuple[slice, torch.Tensor]]:
        require_memory(
            32 * self.n_features_in_, HOST, "Projecting one volume", "Crop or shrink it."
        )
        # Integers with a large offset need float64 until it is taken off.
        dtype = np.promote_types(tall.dtype, np.float32)
        for rows in self._spans(tall):
            yield rows, to_tensor(np.asarray(tall[rows]), HOST, dtype)

    def _source(self, step: Any) -> Source:
        return Source(step, {"device": self.device, "n_jobs": self.n_jobs, "verbose": False})

    def _kinds_of_columns(self) -> np.ndarray:
        """The window that each feature comes from, unless it is there to tell the depth."""
        sides, kinds = Axes(*self.axes_).planes_shape[1:], []
        for axis, steps in enumerate(self.steps_[: 2 if self.sides_are_alike_ else 3]):
            own = steps[-1]._kinds_of_columns()
            own = np.where(own == "quadrants", DEPTH, own) if axis else own
            kinds.append(np.tile(own, min(3, count_views(sides[axis], self.n_slabs_))))
        kinds.insert(1, np.full(self.n_features_out_ - sum(map(len, kinds)), DEPTH))
        return np.concatenate(kinds)

    def _as_measured(self, samples: np.ndarray) -> np.ndarray:
        """With each volume's slices one below the other, so that it is read as an image is."""
        volumes = super()._as_measured(samples)
        if volumes.shape[1:] != Axes(*self.axes_).planes_shape:
            return volumes
        return volumes.reshape(*volumes.shape[:2], -1, volumes.shape[-1])

    def _slices_of(self, tall: Samples, rows: np.ndarray) -> np.ndarray:
        """Reads one volume at a time, so that only the slices take memory."""
        shape = 1, *Axes(*self.axes_).planes_shape
        volumes = (np.asarray(tall[row : row + 1]).reshape(shape) for row in rows)
        return np.concatenate([np.asarray(some_slices(volume)) for volume in volumes])

    def _check_pixels(self, images: np.ndarray, unit_matters: bool = True) -> None:
        rows = np.arange(0, len(images), -(-len(images) // FOR_ADAPTED.n_images))
        super()._check_pixels(self._slices_of(images, rows), unit_matters)


def _channels_first(step: Any) -> Any:
    has_format = "data_format" in parameters_of(step)
    return clone(step).set_params(data_format="channels_first") if has_format else step


def _for_sides(features: Any, keep_depth: bool) -> Any:
    """As many networks for the views whose rows are the depth, which quadrants would tell."""
    if not isinstance(features, MyrtleRandomFeatures):
        return features
    given = check_windows(
        ("mean", "quadrants") if str(features.windows) == "auto" else features.windows
    )
    kept = [name for name in given if name != "quadrants"] or ["mean"]
    windows = check_windows(kept + ["quadrants"] * keep_depth)
    share = len(window_names(windows)) / len(window_names(given))
    return clone(features).set_params(
        windows=windows,
        n_components=math.ceil(features.n_components * share),
        invariance=features.invariance and "flip",
    )
