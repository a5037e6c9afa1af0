"""The ZCATransformer estimator."""

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import OneToOneFeatureMixin
from sklearn.utils.validation import check_array, check_is_fitted

from .._pixels.axes import DATA_FORMATS, Axes, unflatten
from .._pixels.channels import find_channel_axes, sample_images
from .._pixels.channels_mixin import ChannelsMixin
from .._pixels.one_image import warn_if_one_image
from .._pixels.pixel_checks import warn_of_outliers
from .._runtime.device import float_dtype, resolve_device, to_numpy, to_tensor
from .._runtime.memory import HOST, band_values, require_memory, spans
from .._runtime.precision import full_precision
from .._runtime.progress import Verbose, progress
from .._sklearn.estimator import ArrayTransformer, all_or_nothing, public, refuse_data_frames
from .._sklearn.inputs import check_same_shape, from_containers, validate_samples
from .._sklearn.parameters import (
    check_choice,
    check_integer,
    check_number,
    check_verbose,
    draw_seed,
)
from ._local import LocalWhitening, learn_filter, patch_sides
from ._module import Whitener
from ._zca import PreparedRows, Whitening, decompose, whitening_gains

_LOCAL_RIDGE = 0.1
_LARGEST_EXACT_SIDE = 4096
_LOW_RANK = 1024
_MOST_COMPONENT_VALUES = 2**27
# Fewer rows at a time would read all the components for too little work.
_FEWEST_ROWS_PER_TILE = 64


@public
class ZCATransformer(OneToOneFeatureMixin, ChannelsMixin, ArrayTransformer):
    """Decorrelate the pixels of images, and keep them images.

    Along each principal axis, with variance `v`, the centred data is multiplied by
    `(v + regularization * mean_variance) ** -0.5`. Local whitening does so for small patches, and
    is one convolution. Global whitening does so for whole samples. Samples may have any shape, and
    come back in that shape. Pixels of images may be NaN or masked.

    Parameters
    ----------
    regularization : float or "auto", default="auto"
        The ridge on the variances, as a share of their mean. "auto" is 0.1 for local whitening, and
        `max(1, n_pixels / n_samples)` for global whitening, where 0 decorrelates the training data
        fully.
    method : {"auto", "local", "global"}, default="auto"
        "local" learns a symmetric filter of up to 5x5 pixels, which commutes with flips and, on
        square images, with rotations. "auto" takes it for images and signals, unless their channel
        axis is in doubt, or `n_components`, `normalize` or `solver` is set.
    n_components : int or "auto", default="auto"
        The most principal axes for global whitening to find. The other directions share the
        variance that is left over. "auto" takes all the axes if there are at most 4,096 samples or
        pixels, and otherwise 1,024; in either case no more than 2**27 / n_pixels.
    normalize : bool, default=False
        The thesis's form: centre each sample on its own mean and scale it to unit length, in
        place of centring on the training mean. This discards brightness and contrast.
    scale_channels : bool or "auto", default="auto"
        First give each channel mean 0 and variance 1, so that its unit does not matter. Values far
        outside its usual range count for neither, and are compressed logarithmically.
        "auto" does so for images, unless `normalize` is set.
    outliers : {"compress", "keep"}, default="compress"
        With scaled channels, "keep" takes far values for signal, as the flux of a star is. Only
        those that stand apart even from the brightest, as a fill value does, are then missing.
    solver : {"auto", "exact", "randomized"}, default="auto"
        For global whitening. "exact" decomposes the pixels' covariance or the samples' Gram
        matrix, whichever is smaller. "randomized" forms neither. "auto" takes it when both sides
        are above 4,096 and at most a quarter of the axes are wanted.
    image_shape : tuple of int, default=None
        For flat rows that are images, the argument of `row.reshape`. Without it they are a table.
    data_format : {"auto", "channels_first", "channels_last"}, default="auto"
        "auto" takes as channels the one end axis of size 1, 3 or 4, or else the end axis beside
        two equal sides. Where that leaves doubt, it scales along both end axes.
    device : str, default="auto"
        "cpu", "cuda" or "cuda:<n>". "auto" is CUDA where there is one.
    random_state : int, RandomState instance or None, default=None
        Seeds the randomized solver.
    verbose : bool or "auto", default="auto"
        Show a progress bar. "auto" does so for long work in a terminal or a notebook.

    Attributes
    ----------
    channels_ : dict
        Statistics of each channel: its "mean", which missing pixels get, its "scale", and the
        limits "low" and "high" past which a value is an outlier.
    method_ : str
        "local" or "global".
    regularization_ : float
        The ridge that was used.
    normalize_, scale_channels_ : bool
        Whether samples are normalised, and whether channels are scaled.
    mean_ : ndarray of shape (n_channels,) or (n_pixels,)
        The training mean after any scaling, or zeros with `normalize=True`.
    filter_ : ndarray of shape (n_channels, n_channels, rows, columns)
        Local: the convolution, which is applied with mirrored borders.
    components_ : ndarray of shape (n_axes, n_pixels)
        Global: the principal axes. Directions without variance are left out.
    explained_variance_, gains_ : ndarray of shape (n_axes,)
        Global: the variance along each axis, and the factor by which it is multiplied.
    complement_gain_ : float
        Global: the factor for all other directions.
    n_components_, solver_
        Global: the number of axes that were found, and the solver that found them.
    image_shape_, channel_axes_ : tuple of int
        The shape of a sample after any `image_shape`, and its axes that index channels.
    input_shape_ : tuple of int
        The shape of a sample.
    n_features_in_ : int
        The number of values in a sample.

    Examples
    --------
    >>> import numpy as np
    >>> from sklearn.datasets import load_digits
    >>> from sklearn_convkernel import ZCATransformer
    >>> images = load_digits().images
    >>> zca = ZCATransformer().fit(images)
    >>> whitened = zca.transform(images)
    >>> whitened.shape
    (1797, 8, 8)
    >>> np.allclose(zca.inverse_transform(whitened), images)
    True
    """

    reads_in_parts, learns_from_labels = True, False

    def __init__(
        self,
        regularization: float | str = "auto",
        *,
        method: str = "auto",
        n_components: int | str = "auto",
        normalize: bool = False,
        scale_channels: bool | str = "auto",
        outliers: str = "compress",
        solver: str = "auto",
        image_shape: Sequence[int] | None = None,
        data_format: str = "auto",
        device: str = "auto",
        random_state: Any = None,
        verbose: Verbose = "auto",
    ) -> None:
        self.regularization = regularization
        self.method = method
        self.n_components = n_components
        self.normalize = normalize
        self.scale_channels = scale_channels
        self.outliers = outliers
        self.solver = solver
        self.image_shape = image_shape
        self.data_format = data_format
        self.device = device
        self.random_state = random_state
        self.verbose = verbose

    @all_or_nothing
    def fit(self, X: Any, y: Any = None) -> Self:
        """Learn the scales of the channels, and the whitening.

        Parameters
        ----------
        X : array-like of shape (n_samples, ...)
        y : ignored
        """
        check_number("regularization", self.regularization, allow_zero=True, or_else="auto")
        check_integer("n_components", self.n_components, 1, or_else="auto")
        check_choice("normalize", self.normalize, (True, False))
        check_choice("solver", self.solver, ("auto", "exact", "randomized"))
        check_choice("scale_channels", self.scale_channels, ("auto", True, False))
        check_choice("data_format", self.data_format, DATA_FORMATS)
        check_verbose(self.verbose)
        check_choice("method", self.method, ("auto", "local", "global"))
        device = resolve_device(self.device)
        samples = validate_samples(self, X, reset=True)
        images = unflatten(samples, self.image_shape)
        if y is None and self.image_shape is None:
            warn_if_one_image(samples)
        self.input_shape_, self.image_shape_ = samples.shape[1:], images.shape[1:]
        self.channel_axes_ = find_channel_axes(images, self.data_format)
        self.method_, self.normalize_ = self._choose_method(), bool(self.normalize)
        self._fit_scaling(images)
        with full_precision(device):
            if self.method_ == "local":
                self._fit_local(images, device)
            else:
                self._fit_global(samples.reshape(len(samples), -1), device)
        return self

    def transform(self, X: Any) -> np.ndarray:
        """Whiten the samples.

        Parameters
        ----------
        X : array-like of shape (n_samples, ...)

        Returns
        -------
        whitened : ndarray of the shape of X
        """
        check_is_fitted(self)
        samples = validate_samples(self, X, reset=False)
        if samples.ndim > 2:
            refuse_data_frames(self, "images")
        check_same_shape(self, samples.shape[1:], self.input_shape_)
        images = unflatten(samples, self.image_shape)
        # New rows of a table may lie anywhere, but unsigned integers are flattened pixels.
        are_pixels = images.ndim > 2 or (self.channels_ or {}).get("dtype") in ("uint8", "uint16")
        self._check_pixels(images, unit_matters=are_pixels and not self.normalize_)
        return self._apply(samples, inverse=False)

    def inverse_transform(self, X: Any) -> np.ndarray:
        """Undo `transform`. With `normalize=True`, samples come back centred and of length 1.

        Parameters
        ----------
        X : array-like of shape (n_samples, ...)

        Returns
        -------
        samples : ndarray of the shape of X
        """
        check_is_fitted(self)
        samples = check_array(from_containers(X), allow_nd=True, estimator=self, input_name="X")
        check_same_shape(self, samples.shape[1:], self.input_shape_)
        return self._apply(samples, inverse=True)

    def to_torch(self) -> torch.nn.Module:
        """`transform` as a torch module of float tensors, which can be differentiated and exported.

        Returns
        -------
        module : torch.nn.Module
        """
        check_is_fitted(self)
        return Whitener(self)

    @property
    def _vouches_for_unit(self) -> bool:
        """Whether a next step need not check it. Global whitening can blow new images up."""
        return getattr(self, "method_", None) == "local"

    def _as_measured(self, samples: np.ndarray) -> np.ndarray:
        return unflatten(samples, self.image_shape)

    def _choose_method(self) -> str:
        has_axes = len(self.image_shape_) in (2, 3) and len(self.channel_axes_) <= 1
        has_global_settings = self.normalize or (self.n_components, self.solver) != ("auto", "auto")
        if self.method == "local" and not has_axes:
            raise ValueError(
                f"method='local' needs images, and cannot tell the axes of samples of shape "
                f"{self.image_shape_}. Set image_shape or data_format."
            )
        if self.method == "local" and has_global_settings:
            raise ValueError("n_components, normalize and solver need method='global'.")
        is_local = self.method != "global" and has_axes and not has_global_settings
        return "local" if is_local else "global"

    def _fit_scaling(self, images: np.ndarray) -> None:
        automatic = images.ndim > 2 and not self.normalize
        self.scale_channels_ = bool(
            automatic if self.scale_channels == "auto" else self.scale_channels
        )
        channels = self._fit_channels(images, self.channel_axes_)
        if not self.scale_channels_:
            warn_of_outliers(images, channels, "set scale_channels=True")

    def _fit_local(self, images: np.ndarray, device: torch.device) -> None:
        n_channels, *sides = self._as_planes(images).shape[1:]
        require_memory(
            8 * 8 * (n_channels * math.prod(patch_sides(n_channels, *sides))) ** 2,
            device,
            f"Whitening {n_channels:,} channels",
            "Check data_format, or set method='global'.",
        )
        sample = to_tensor(self._as_planes(sample_images(images)), device, np.float64)
        sample = self._per_plane().prepare(sample, self.scale_channels_)
        mean = sample.mean(dim=(0, 2, 3))
        is_auto = self.regularization == "auto"
        self.regularization_ = _LOCAL_RIDGE if is_auto else float(self.regularization)
        self.mean_ = to_numpy(mean)
        self.filter_ = to_numpy(learn_filter(sample - mean[:, None, None], self.regularization_))

    def _fit_global(self, rows: np.ndarray, device: torch.device) -> None:
        n_rows, width = rows.shape
        rank, self.solver_ = self._choose_rank_and_solver(n_rows, width)
        dtype, side = float_dtype(rows), min(n_rows, width)
        # An eigendecomposition, or a QR, needs about five copies of its float64 matrix.
        workspace = 5 * 8 * side * (side if self.solver_ == "exact" else rank)
        require_memory(
            workspace + rank * width * dtype.itemsize,
            device,
            f"Finding {rank:,} principal axes of {n_rows:,} samples of {width:,} values",
            "Lower n_components and use solver='randomized'.",
        )
        seed = draw_seed(self.random_state) if self.solver_ == "randomized" else None
        prepared = PreparedRows(rows, self._per_column(), self.scale_channels_)
        found = decompose(prepared, rank, self.normalize, seed, dtype, device, self.verbose)
        self.mean_, self.components_, self.explained_variance_, total_variance = found
        self.n_components_ = len(self.components_)
        self.regularization_ = float(
            max(1, width / n_rows) if self.regularization == "auto" else self.regularization
        )
        self.gains_, self.complement_gain_ = whitening_gains(
            self.explained_variance_, total_variance, width, self.regularization_
        )

    def _as_planes(self, images: np.ndarray) -> np.ndarray:
        """A view (n, channels, height, width). A signal is one pixel wide."""
        return Axes(self.image_shape_, next(iter(self.channel_axes_), None)).planes(images)

    def _per_plane(self) -> Any:
        channels = self._channels()
        return channels and channels.map(lambda field: field.reshape(-1, 1, 1))

    def _per_column(self) -> Any:
        """The channels' statistics for each value of a flat row, or None if there are none."""
        channels = self._channels()
        return channels and channels.map(lambda at: np.broadcast_to(at, self.image_shape_).ravel())

    def _choose_rank_and_solver(self, n_rows: int, width: int) -> tuple[int, str]:
        side = min(n_rows, width)
        if self.n_components == "auto":
            rank = side if side <= _LARGEST_EXACT_SIDE else _LOW_RANK
            rank = max(1, min(rank, _MOST_COMPONENT_VALUES // width))
        else:
            rank = min(side, int(self.n_components))
        if self.solver != "auto":
            return rank, self.solver
        return rank, "randomized" if side > max(_LARGEST_EXACT_SIDE, 4 * rank - 1) else "exact"

    def _apply(self, samples: np.ndarray, inverse: bool) -> np.ndarray:
        device = resolve_device(self.device)
        dtype = float_dtype(samples)
        require_memory(
            samples.size * dtype.itemsize,
            HOST,
            f"The result for {len(samples):,} samples of shape {self.input_shape_}",
            "Transform fewer samples at a time.",
        )
        result = np.empty(samples.shape, dtype)
        whitening: LocalWhitening | Whitening
        if self.method_ == "local":
            source, target = (
                self._as_planes(array.reshape(-1, *self.image_shape_))
                for array in (samples, result)
            )
            # The inverse is for looking at images, and runs in SciPy.
            device = HOST if inverse else device
            exact = np.dtype(np.float64) if inverse else np.promote_types(samples.dtype, dtype)
            channels, fewest_rows = self._per_plane(), 1
            whitening = LocalWhitening(
                *(to_tensor(at, device, exact) for at in (self.mean_, self.filter_))
            )
        else:
            source, target = (array.reshape(len(samples), -1) for array in (samples, result))
            channels, fewest_rows, exact = (
                self._per_column(),
                _FEWEST_ROWS_PER_TILE,
                np.dtype(np.float64),
            )
            whitening = Whitening(
                to_tensor(self.mean_, device, np.float64),
                to_tensor(self.components_, device, dtype),
                to_tensor(self.gains_, device, dtype),
                self.complement_gain_,
                self.normalize_,
            )

        tiles = spans(len(source), max(fewest_rows, band_values(device) // self.n_features_in_))
        with full_precision(device):
            for tile in progress(tiles, "Applying ZCA", self.verbose):
                values = to_tensor(source[tile], device, exact).contiguous()
                if inverse:
                    values = whitening.undo(values)
                    values = channels.unscale(values) if self.scale_channels_ else values
                else:
                    values = channels.prepare(values, self.scale_channels_) if channels else values
                    values = whitening.apply(values)
                if not all(
                    at.abs() <= np.finfo(dtype).max for at in (values.amin(), values.amax())
                ):
                    raise ValueError(f"The result overflows {dtype}. Scale X as it was in fit.")
                torch.from_numpy(target[tile]).copy_(values)
        return result
