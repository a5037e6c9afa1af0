"""The MyrtleKernel estimator."""

import os
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import clone

from ..._pixels.channels_mixin import has_missing
from ..._runtime.checkpoint import open_folder
from ..._runtime.device import float_dtype, to_numpy, to_tensor
from ..._runtime.memory import HOST, TILE_VALUES, require_memory, spans
from ..._runtime.progress import Verbose
from ..._sklearn.estimator import all_or_nothing, public
from ..._sklearn.parameters import check_choice
from .._base import BaseMyrtle
from .._layout import BLUR, STRIDE, resolve_layout
from ._gram import USE_FEATURES, Gram
from ._operands import ACTIVATIONS, stage_depths
from ._pairs import KernelSettings


@public
class MyrtleKernel(BaseMyrtle):
    """The exact kernel of an infinitely wide Myrtle network.

    `kernel(X, Y)` is the Gram matrix of two sets of images, so an instance serves as the `kernel`
    of the boosted estimators and of `sklearn.svm.SVC`. As a transformer, `fit(X).transform(Z)` is
    `kernel(Z, X)`. The cost grows with the square of both the image count and the pixel count.

    Images are `(n, h, w)`, `(n, h, w, c)` or `(n, c, h, w)`, as an array, a tensor or a list of
    arrays or PIL images. Their pixels may be NaN or masked.

    Parameters
    ----------
    architecture : str or tuple, default="auto"
        As in `MyrtleRandomFeatures`; the channel counts of a layout have no effect. "auto" is
        myrtle10 below 48x48 pixels, myrtle11 below 128x128 and myrtle15 from there on.
    activation : {"gaussian", "relu"}, default="gaussian"
        What a layer makes of the cosine `r` of two patches: `exp(r - 1)`, or the arc-cosine
        function of the ReLU.
    final_activation : bool, default=False
        Apply the activation once more, to the finished kernel, as Shankar et al. do.
    bias : float, default=0.3
        The value of an added constant input channel, as a share of the root mean square of the
        images of `fit` or, before a fit, of `Y`. Published results use 0.
    scale_channels : bool or "auto", default="auto"
        First give each channel mean 0 and variance 1, so that its unit does not matter. Values far
        outside its usual range count for neither, and are compressed logarithmically.
        "auto" does so unless `bias` is 0.
    invariance : {None, "flip", "dihedral"}, default=None
        Sum the kernel over the images and their left-right mirror images, or over all eight
        rotations and reflections. Takes two or eight times as long, or four or 32 times where a
        pooling meets an odd side.
    image_shape : tuple of int, default=None
        For flat rows, the argument of `row.reshape`. Without it, a row of up to 32 values is
        one pixel with that many channels, and a wider row is refused.
    data_format : {"auto", "channels_first", "channels_last"}, default="auto"
        "auto" takes as channels the one end axis that has size 1, 3 or 4, or lies beside two equal
        sides. Where those rules disagree or say nothing, it raises.
    checkpoint_dir : str or path, default=None
        A folder in which finished tiles of every Gram matrix are kept. The same call then goes
        on from where it was stopped.
    backend : {"auto", "torch", "fused"}, default="auto"
        "fused" is a compiled float32 kernel, which "auto" takes: in Numba on a CPU, and in Triton
        on CUDA, where each call is spot-checked against torch. The backends agree to rounding.
    precision : {"float32", "float64"}, default="float32"
        The arithmetic of the layers. The result is float64 for float64 input and float32 for all
        other input, whatever the precision.
    device : str, default="auto"
        "cpu", "cuda" or "cuda:<n>". "auto" is CUDA where there is one.
    n_jobs : int, default=None
        Compute the tiles as joblib tasks on this many workers, such as those of a Dask cluster.
        None works in this process, which already uses all its cores.
    verbose : bool or "auto", default="auto"
        Show a progress bar. "auto" does so for long work in a terminal or a notebook.

    Attributes
    ----------
    X_fit_ : ndarray
        The training images.
    layout_ : tuple
        The layout that `architecture` stands for.
    channels_ : dict
        Statistics of each channel: its "mean", which missing pixels get, its "scale", and the
        limits "low" and "high" past which a value is an outlier.
    scale_channels_ : bool
        Whether the channels are scaled.
    bias_ : float
        The value of the constant channel.
    activation_, final_activation_, invariance_
        These parameters as they were in `fit`.
    n_features_out_ : int
        The number of training images.
    input_shape_ : tuple of int
        The shape of a sample as it was given to `fit`.
    image_shape_ : tuple of int
        That sample's channels, height and width.
    axes_ : tuple
        Its shape once unfolded, its channel axis or None, and its number of axes in space.
    n_features_in_ : int
        The number of values in a sample.

    References
    ----------
    V. Shankar et al., "Neural Kernels Without Tangents", ICML 2020.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from sklearn_convkernel import MyrtleKernel
    >>> images = load_digits().images[:10]
    >>> MyrtleKernel()(images[:3]).diagonal()
    array([1., 1., 1.])
    >>> MyrtleKernel().fit(images).transform(images[:3]).shape
    (3, 10)
    """

    _subject = "exact"
    reads_in_parts, learns_from_labels = True, False

    def __init__(
        self,
        architecture: str | Sequence[int | str] = "auto",
        *,
        activation: str = "gaussian",
        final_activation: bool = False,
        bias: float = 0.3,
        scale_channels: bool | str = "auto",
        invariance: str | None = None,
        image_shape: Sequence[int] | None = None,
        data_format: str = "auto",
        checkpoint_dir: str | os.PathLike | None = None,
        backend: str = "auto",
        precision: str = "float32",
        device: str = "auto",
        n_jobs: int | None = None,
        verbose: Verbose = "auto",
    ) -> None:
        self.architecture = architecture
        self.activation = activation
        self.final_activation = final_activation
        self.bias = bias
        self.scale_channels = scale_channels
        self.invariance = invariance
        self.image_shape = image_shape
        self.data_format = data_format
        self.checkpoint_dir = checkpoint_dir
        self.backend = backend
        self.precision = precision
        self.device = device
        self.n_jobs = n_jobs
        self.verbose = verbose

    @all_or_nothing
    def fit(self, X: Any, y: Any = None) -> Self:
        """Keep the training images, and note their scale.

        Parameters
        ----------
        X : array-like of shape (n_images, ...)
        y : ignored
        """
        check_choice("activation", self.activation, ACTIVATIONS)
        check_choice("final_activation", self.final_activation, (True, False))
        samples, images = self._fit_images(X, y)
        self.layout_ = resolve_layout(self.architecture, images.shape[2:], "myrtle10")
        if {BLUR, STRIDE} & {*self.layout_}:
            raise ValueError("The exact kernel's architecture takes 'pool', and no other pooling.")
        self.activation_, self.final_activation_ = self.activation, self.final_activation
        self.n_features_out_ = len(samples)
        self._gram().require_room(self.image_shape_)
        require_memory(
            samples.nbytes, HOST, "A copy of the training images", USE_FEATURES + " their number."
        )
        self.X_fit_ = samples.copy()
        return self

    def transform(self, X: Any) -> np.ndarray:
        """The kernel between some images and the training images.

        Parameters
        ----------
        X : array-like of shape (n_images, ...)

        Returns
        -------
        kernel : ndarray of shape (n_images, n_training_images)
        """
        return self._compute(self._read_images(X), self._as_measured(self.X_fit_))

    def __call__(self, X: Any, Y: Any = None) -> np.ndarray:
        """The kernel between two sets of images.

        Parameters
        ----------
        X : array-like of shape (n_images, ...)
        Y : array-like of shape (n_other_images, ...), default=None
            By default, `X`.

        Returns
        -------
        kernel : ndarray of shape (n_images, n_other_images)
        """
        if isinstance(X, np.ndarray) and X.ndim == 1 and X.dtype != object:
            raise ValueError(
                f"kernel(X, Y) takes two sets of images, but X is one flat row of {len(X)} values. "
                "KernelRidge, KernelPCA and the like call a kernel row by row: give them "
                "kernel='precomputed', with MyrtleKernel as the step before them in a pipeline. "
                "For one image, pass image[None]."
            )
        Y = X if Y is None else Y
        fitted = self if hasattr(self, "X_fit_") else clone(self).fit(Y)
        return fitted._compute(fitted._read_images(X), fitted._read_images(Y))

    def _compute(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return self._gram().compute(self._prepare(left), self._prepare(right))

    def _prepare(self, images: np.ndarray) -> np.ndarray:
        channels = self._channels()
        if channels is None or not (self.scale_channels_ or has_missing(images)):
            return images
        dtype = float_dtype(images)
        require_memory(
            images.size * dtype.itemsize,
            HOST,
            f"Scaling {len(images):,} images",
            "Pass fewer at a time.",
        )
        prepared = np.empty(images.shape, dtype)
        for rows in spans(len(images), TILE_VALUES // images[0].size):
            tile = to_tensor(images[rows], HOST, np.float64)
            prepared[rows] = to_numpy(channels.prepare(tile, self.scale_channels_))
        return prepared

    def _gram(self) -> Gram:
        # As plain values, whose repr names the tiles of a checkpoint.
        settings = KernelSettings(
            stage_depths(self.layout_),
            str(self.activation_),
            bool(self.final_activation_),
            self.bias_,
            self.invariance_ and str(self.invariance_),
            str(self.precision),
        )
        folder = open_folder(self.checkpoint_dir)
        return Gram(settings, self.backend, self.device, folder, self.n_jobs, self.verbose)
