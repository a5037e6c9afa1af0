"""The MyrtleRandomFeatures estimator."""

import copy
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, Self

import numpy as np
import torch
from sklearn.utils.validation import check_is_fitted

from ..._pixels.axes import Axes
from ..._pixels.channels import sample_images
from ..._runtime.device import (
    Values,
    empty,
    float_dtype,
    give_back_gpu_memory,
    resolve_device,
    to_numpy,
    to_tensor,
    upload,
)
from ..._runtime.lazy import LazyRows, Samples
from ..._runtime.memory import HOST, TILE_VALUES, band_values, gpu_tile_bytes, require_memory, spans
from ..._runtime.precision import full_precision
from ..._runtime.progress import Verbose, progress
from ..._runtime.tasks import find_workers
from ..._sklearn.estimator import all_or_nothing, public
from ..._sklearn.parameters import (
    check_choice,
    check_integer,
    check_transformer,
    draw_seed,
)
from ..._sklearn.steps import Step
from .._backends import load_backend
from .._base import BaseMyrtle, root_mean_square
from .._layout import Layer, anti_aliased_layout, resolve_layout, trace_layers
from ._adapted_filters import adapt_filters
from ._module import FusedNetworks, RandomNetworks
from ._network_features import FEW_IMAGES, Backend, Networks, network_features
from ._scaling import FOR_ADAPTED, FOR_RANDOM, means_and_scales, sample_rows
from ._tiles import plan_tiles
from ._weights import draw_filters
from ._windows import check_windows, window_names

# The same for any number of images, so that the blocks of two sets of images line up.
_COLUMNS_PER_BLOCK = 4096
_IMAGES_TO_ADAPT_TO = 128
# Up to this many weights are kept between calls, and run in one go on a few images.
_MOST_CACHED_WEIGHTS = 2**22
_MOST_VALUES_AT_ONCE = 2**19
_GPU_TILES = 16
# On a CPU, return to Python about once a second, for the progress bar and for Ctrl-C.
_FLOPS_PER_THREAD_AND_TILE = 10**11

_traced_layers = lru_cache(trace_layers)


@public
class MyrtleRandomFeatures(BaseMyrtle):
    """Features of images from many narrow, random, untrained convolutional networks.

    Each network is a chain of 3x3 convolutions, ReLUs and poolings. Its last activations are
    averaged over a few windows of the image and normalised. The outputs of all the networks are
    joined and standardised. Labels play no part.

    Images are `(n, h, w)`, `(n, h, w, c)` or `(n, c, h, w)`, as an array, a tensor or a list of
    arrays or PIL images. Their pixels may be NaN or masked.

    Parameters
    ----------
    architecture : str or tuple, default="auto"
        One of the thesis's networks, "myrtle5", "myrtle7", "myrtle10", "myrtle11" and "myrtle15",
        or a layout of channel counts and poolings such as `(1, 2, "blur", 4, "blur", 8)`. "pool" is
        the 2x2 mean, and "blur" an anti-aliased one. "stride" convolves only every other row and
        column, and then blurs. "auto" is a layout that suits the images' size or, with random
        filters, myrtle5 below 48x48 pixels, myrtle11 below 128x128 and myrtle15 from there on.
    n_components : int, default=16384
        The number of features. Accuracy and time both grow with it.
    filters : {"auto", "adapted", "random"}, default="auto"
        "adapted" draws first filters from patches of the training images, and whitens, scales and
        centres the later ones on them. "random" is the thesis's form, which redraws its filters
        from the seed and stores none. "auto" adapts them, unless `architecture` or
        `filter_transformer` is given, `bias` is 0 or `standardize` is False.
    windows : "auto", str or tuple of str, default="auto"
        What is taken of a network's last activations: their "mean", four means weighted towards
        the "quadrants" (for a signal, its quarters), and their "max". "auto" is the first two with
        adapted filters, and otherwise the mean.
    bias : float, default=0.3
        The size of the first layer's offsets, as a share of the training images' root mean
        square. Random filters get it as a constant input channel. With 0, the thesis's form, the
        features cannot tell `x` from `3 * x`.
    scale_channels : bool or "auto", default="auto"
        First give each channel mean 0 and variance 1, so that its unit does not matter. Values far
        outside its usual range count for neither, and are compressed logarithmically.
        "auto" does so unless `bias` is 0.
    outliers : {"compress", "keep"}, default="compress"
        With scaled channels, "keep" takes far values for signal, as the flux of a star is. Only
        those that stand apart even from the brightest, as a fill value does, are then missing.
    invariance : {None, "flip", "dihedral"}, default=None
        Sum each network's output over the image and its left-right mirror image, or over all
        eight rotations and reflections. Takes two or eight times as long.
    standardize : bool, default=True
        Centre the features and give them like variances, which sum to under 1. The means and
        scales are learned from up to 128 of the training images; if those are all alike, the
        features stay as they are. False is the thesis's form.
    filter_transformer : transformer, default=None
        Changes the random filters, as `SpectralNormProjector` does. A clone is fitted on each
        layer's stack `(n_networks, c_out, c_in, 3, 3)`, and the model keeps the results.
    image_shape : tuple of int, default=None
        For flat rows, the argument of `row.reshape`. Without it, a row of up to 32 values is
        one pixel with that many channels, and a wider row is refused.
    data_format : {"auto", "channels_first", "channels_last"}, default="auto"
        "auto" takes as channels the one end axis that has size 1, 3 or 4, or lies beside two equal
        sides. Where those rules disagree or say nothing, it raises.
    backend : {"auto", "torch", "fused"}, default="auto"
        "fused" is a compiled float32 kernel, which "auto" takes: in Numba on a CPU, and in Triton
        on CUDA, where each call is spot-checked against torch. The backends agree to rounding.
    precision : {"float32", "float64"}, default="float32"
        The arithmetic of the convolutions. The result is float64 for float64 input and float32
        for all other input, whatever the precision.
    device : str, default="auto"
        "cpu", "cuda" or "cuda:<n>". "auto" is CUDA where there is one.
    n_jobs : int, default=None
        Compute the blocks as joblib tasks on this many workers, such as those of a Dask cluster.
        None works in this process, which already uses all its cores.
    random_state : int, RandomState instance or None, default=None
        Seeds the weights.
    verbose : bool or "auto", default="auto"
        Show a progress bar. "auto" does so for long work in a terminal or a notebook.

    Attributes
    ----------
    layout_ : tuple
        The layout that `architecture` stands for.
    channels_ : dict
        Statistics of each channel: its "mean", which missing pixels get, its "scale", and the
        limits "low" and "high" past which a value is an outlier.
    scale_channels_ : bool
        Whether the channels are scaled.
    bias_ : float
        With random filters, the value of the constant channel.
    seed_ : int
        The seed of the weights.
    invariance_ : str or None
        `invariance` as it was in `fit`.
    mean_, scale_ : ndarray of shape (n_components,) or None
        With `standardize`, what is taken off each feature, and what it is then divided by.
    adapted_ : bool
        Whether the filters are adapted.
    windows_ : tuple of str
        The windows. The features are ordered by network, then by window, then by channel.
    filters_ : list of ndarray or None
        Each layer's filters, if they were adapted or transformed.
    offsets_ : list of ndarray or None
        With adapted filters, what each layer adds before its ReLU: `(n_networks, c_out)`.
    input_scale_ : float
        With adapted filters and unscaled channels, what the images are divided by. Otherwise 1.
    n_networks_ : int
        The number of networks. The last one's output is cut to meet `n_components`.
    n_features_out_ : int
        The number of features.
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
    M. Vinnichenko, "A Practical Implementation of Kernel Models of Deep Learning", 2021.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from sklearn_convkernel import MyrtleRandomFeatures
    >>> images = load_digits().images[:10]
    >>> features = MyrtleRandomFeatures(n_components=5000, random_state=0).fit(images)
    >>> features.transform(images).shape
    (10, 5000)
    >>> [block.shape for block in features.iter_blocks(images)]
    [(10, 4080), (10, 920)]
    """

    _subject = "features"
    reads_in_parts, learns_from_labels, _yields_new_blocks = True, False, True
    mean_: np.ndarray | None
    scale_: np.ndarray | None
    filters_: list[np.ndarray] | None
    offsets_: list[np.ndarray] | None

    def __init__(
        self,
        architecture: str | Sequence[int | str] = "auto",
        *,
        n_components: int = 16384,
        filters: str = "auto",
        windows: str | Sequence[str] = "auto",
        bias: float = 0.3,
        scale_channels: bool | str = "auto",
        outliers: str = "compress",
        invariance: str | None = None,
        standardize: bool = True,
        filter_transformer: Any = None,
        image_shape: Sequence[int] | None = None,
        data_format: str = "auto",
        backend: str = "auto",
        precision: str = "float32",
        device: str = "auto",
        n_jobs: int | None = None,
        random_state: Any = None,
        verbose: Verbose = "auto",
    ) -> None:
        self.architecture = architecture
        self.n_components = n_components
        self.filters = filters
        self.windows = windows
        self.bias = bias
        self.scale_channels = scale_channels
        self.outliers = outliers
        self.invariance = invariance
        self.standardize = standardize
        self.filter_transformer = filter_transformer
        self.image_shape = image_shape
        self.data_format = data_format
        self.backend = backend
        self.precision = precision
        self.device = device
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    @property
    def is_standardized(self) -> bool:
        """Whether the features are float32 and of like variances, and so survive int8."""
        mean = getattr(self, "mean_", None)
        return mean is not None and self.precision == "float32" and bool(mean.any())

    @all_or_nothing
    def fit(self, X: Any, y: Any = None) -> Self:
        """Draw the networks, and learn the scales of the images and of their features.

        Parameters
        ----------
        X : array-like of shape (n_images, ...)
        y : ignored
        """
        images = self._fit_networks(X, y)
        self._fit_filters(images)
        self._fit_scales(images)
        return self

    @all_or_nothing
    def fit_transform(self, X: Any, y: Any = None) -> np.ndarray:
        """`fit(X).transform(X)`, which refuses a result too large for memory before any work."""
        images = self._fit_networks(X, y)
        self._require_result(images)
        self._fit_filters(images)
        self._fit_scales(images)
        return self.transform(X)

    def transform(self, X: Any) -> np.ndarray:
        """Compute the features of the images.

        Parameters
        ----------
        X : array-like of shape (n_images, ...)

        Returns
        -------
        features : ndarray of shape (n_images, n_components)
        """
        images = self._validate_images(X)
        self._require_result(images)
        features = np.empty((len(images), self.n_features_out_), float_dtype(images))
        for _ in self._generate_blocks(images, HOST, self.n_jobs, torch.from_numpy(features)):
            pass
        # In a pipeline's fit, this runs after the transformer's own.
        give_back_gpu_memory(self.device)
        return features

    def iter_blocks(self, X: Any, device: str | None = None) -> Iterator[Any]:
        """Yield the columns of `transform(X)` from left to right, about 4,096 at a time.

        Parameters
        ----------
        X : array-like of shape (n_images, ...)
        device : str, default=None
            Yield tensors on this device, in place of arrays.

        Yields
        ------
        block : ndarray or tensor of shape (n_images, n_columns)
        """
        where = HOST if device is None else resolve_device(device)
        blocks = self._generate_blocks(self._validate_images(X), where, self.n_jobs)
        return map(to_numpy, blocks) if device is None else blocks

    def to_torch(self, exportable: bool = True) -> torch.nn.Module:
        """`transform` as a torch module of float tensors, which can be differentiated.

        Parameters
        ----------
        exportable : bool, default=True
            Run the networks in plain torch. False runs them on this transformer's own backend,
            which is faster and keeps no activations, but cannot be exported.

        Returns
        -------
        module : torch.nn.Module
        """
        check_is_fitted(self)
        return RandomNetworks(self) if exportable else FusedNetworks(self)

    def for_shape(self, shape: tuple[int, ...]) -> Self:
        """The same networks for images of another size, such as crops.

        Parameters
        ----------
        shape : tuple of int
            Their channels, height and width, in the order of their axes.

        Returns
        -------
        features : MyrtleRandomFeatures
        """
        resized = copy.copy(self).set_params(image_shape=None, data_format="channels_first")
        vars(resized).pop("feature_names_in_", None)
        resized.input_shape_ = resized.image_shape_ = shape
        resized.axes_ = tuple(Axes(shape, 0))
        resized.n_features_in_ = math.prod(shape)
        # Such images need not resemble the training images, so their unit is not checked.
        resized.channels_ = self.channels_ and self.channels_ | {"n_images": 0}
        return resized

    def get_filters(self, layer: int) -> np.ndarray:
        """The filters of one convolution, counted from 0, of all the networks.

        Parameters
        ----------
        layer : int

        Returns
        -------
        filters : ndarray of shape (n_networks, c_out, c_in, 3, 3)
            With random filters and a bias, layer 0's last input channel is the constant one.
        """
        check_is_fitted(self)
        layers = self._layers()
        check_choice("layer", layer, range(len(layers)))
        require_memory(
            12 * self.n_networks_ * layers[layer].n_weights,
            HOST,
            f"Drawing layer {layer} of {self.n_networks_:,} networks",
            "Lower n_components: the first networks stay the same.",
        )
        return self._filters(layer, slice(0, self.n_networks_))

    def _fit_networks(self, X: Any, y: Any) -> Samples:
        """Settle the networks' shape, and return the images as (n, c, h, w)."""
        check_integer("n_components", self.n_components, 1)
        check_choice("standardize", self.standardize, (True, False))
        self.adapted_ = self._adapts_filters()
        _, images = self._fit_images(X, y)
        if self.adapted_ and _is_auto(self.architecture):
            self.layout_ = anti_aliased_layout(images.shape[2:])
        else:
            self.layout_ = resolve_layout(self.architecture, images.shape[2:], "myrtle5")
        has_places = self.adapted_ and max(self._layers()[-1].output_sides) > 1
        automatic = ("mean", "quadrants") if has_places else "mean"
        self.windows_ = check_windows(automatic if _is_auto(self.windows) else self.windows)
        self.seed_ = draw_seed(self.random_state)
        self.n_features_out_ = int(self.n_components)
        self.n_networks_ = math.ceil(self.n_features_out_ / self._network_width())
        return images

    def _adapts_filters(self) -> bool:
        check_choice("filters", self.filters, ("auto", "adapted", "random"))
        if self.filters == "adapted" and self.filter_transformer is not None:
            raise ValueError("filter_transformer acts on random filters. Set filters='random'.")
        if self.filters != "auto":
            return self.filters == "adapted"
        is_thesis_form = not self.standardize or np.array_equal(self.bias, 0)
        return (
            _is_auto(self.architecture) and not is_thesis_form and self.filter_transformer is None
        )

    def _fit_filters(self, images: Samples) -> None:
        self.offsets_, self.input_scale_ = None, 1.0
        if not self.adapted_:
            self.filters_ = None if self.filter_transformer is None else self._transform_filters()
            return
        self._require_workspace(len(images))
        self._require_filters("adapted", "Lower n_components, or set filters='random'.")
        if not self.scale_channels_:
            self.input_scale_ = root_mean_square(images) or 1.0
        device = self._choose_path()[1]
        sample = self._prepare(
            sample_images(images, _IMAGES_TO_ADAPT_TO), float_dtype(images), device
        )
        with full_precision(device):
            self.filters_, self.offsets_ = adapt_filters(
                sample.float(), self._layers(), self.n_networks_, float(self.bias), self.seed_
            )

    def _fit_scales(self, images: Samples) -> None:
        self.mean_ = self.scale_ = None
        if not self.standardize:
            return
        require_memory(
            64 * self.n_features_out_,
            HOST,
            f"Standardising {self.n_features_out_:,} features",
            "Lower n_components.",
        )
        rule = FOR_ADAPTED if self.adapted_ else FOR_RANDOM
        rows = sample_rows(len(images), rule.n_images, self.seed_)
        self._require_workspace(len(rows))
        # So few images are not worth sending to any workers.
        sample = LazyRows.of(images, np.asarray)[rows]
        blocks = self._generate_blocks(sample, self._choose_path()[1], None)
        self.mean_, self.scale_ = np.array(means_and_scales(blocks, rule.floor), self.precision)

    def _layers(self) -> list[Layer]:
        channels, height, width = self.image_shape_
        has_bias_channel = bool(self.bias_) and not self.adapted_
        return _traced_layers(self.layout_, channels + has_bias_channel, height, width)

    def _network_width(self) -> int:
        return len(window_names(self.windows_)) * self._layers()[-1].out_channels

    def _kinds_of_columns(self) -> np.ndarray:
        """The window that each feature comes from."""
        of_a_network = np.repeat(window_names(self.windows_), self._layers()[-1].out_channels)
        return np.resize(of_a_network, self.n_features_out_)

    def _filters(self, depth: int, networks: slice) -> np.ndarray:
        if self.filters_ is not None:
            return self.filters_[depth][networks].copy()
        return draw_filters(self.seed_, depth, self._layers()[depth], networks)

    def _require_filters(self, kind: str, way_out: str) -> None:
        require_memory(
            16 * self.n_networks_ * sum(layer.n_weights for layer in self._layers()),
            HOST,
            f"Keeping the {kind} filters of {self.n_networks_:,} networks",
            way_out,
        )

    def _transform_filters(self) -> list[np.ndarray]:
        check_transformer("filter_transformer", self.filter_transformer)
        self._require_filters(
            "transformed", "Lower n_components, or leave filter_transformer=None."
        )
        step = Step(self.filter_transformer, {"device": self.device, "verbose": self.verbose})
        stacks = []
        for depth, layer in enumerate(self._layers()):
            drawn = draw_filters(self.seed_, depth, layer, slice(0, self.n_networks_))
            stacks.append(step.fit_transform(drawn, self.seed_, filter_shape=drawn.shape[1:]))
            if stacks[-1].shape != drawn.shape:
                raise ValueError(
                    f"filter_transformer must keep the shape {drawn.shape} of a stack of filters; "
                    f"it returned {stacks[-1].shape}."
                )
        return [stack.astype(np.float32, copy=False) for stack in stacks]

    def _choose_backend(self) -> tuple[Backend, torch.device]:
        fused, device = self._choose_path()
        return load_backend("features", fused, device), device

    def _validate_images(self, X: Any) -> Samples:
        images = self._read_images(X)
        self._require_workspace(len(images))
        return images

    def _require_result(self, images: Samples) -> None:
        require_memory(
            len(images) * self.n_features_out_ * float_dtype(images).itemsize,
            HOST,
            f"{self.n_features_out_:,} features of {len(images):,} images",
            "Lower n_components, or pass this transformer as features= to "
            "BoostedExpmKernelClassifier or BoostedExpmKernelRegressor, which never hold them all.",
        )

    def _require_workspace(self, n_images: int) -> None:
        backend, device = self._choose_backend()
        layers = self._layers()
        block_networks = min(self.n_networks_, self._networks_per_block())
        # Each is held a few times over while it is converted.
        image_bytes = 32 * min(n_images, backend.IMAGES_PER_GROUP) * self.n_features_in_
        weight_bytes = 16 * block_networks * sum(layer.n_weights for layer in layers)
        require_memory(
            backend.workspace_bytes(layers) + image_bytes + weight_bytes,
            device,
            f"Running networks of layout {self.layout_} on images of shape {self.image_shape_}",
            "Use smaller images or a narrower architecture.",
        )

    def _networks_per_block(self) -> int:
        return max(1, _COLUMNS_PER_BLOCK // self._network_width())

    def _column_blocks(self) -> list[slice]:
        return spans(self.n_features_out_, self._networks_per_block() * self._network_width())

    def _generate_blocks(
        self,
        images: Samples,
        where: torch.device,
        n_jobs: int | None,
        out: torch.Tensor | None = None,
    ) -> Iterator[torch.Tensor]:
        """Each block as a new tensor on `where`, or as its columns of `out`."""
        tiles = plan_tiles(
            self._prepare, self._tiles, images, self._choose_path()[1], find_workers(n_jobs)
        )
        n_values = len(images) * self.n_features_out_
        blocks = self._column_blocks()
        is_small = len(images) < FEW_IMAGES and n_values <= _MOST_VALUES_AT_ONCE
        if is_small and self._has_few_weights():
            # For a few images, starting each block would take longer than computing it.
            whole = torch.cat([*tiles(slice(0, self.n_features_out_))])
            whole = to_tensor(whole, where, float_dtype(images))
            whole = whole if out is None else out.copy_(whole)
            yield from (whole[:, columns] for columns in blocks)
            return
        with progress(None, "Myrtle features", self.verbose, n_values) as bar:
            for columns in blocks:
                shape = len(images), columns.stop - columns.start
                block = empty(shape, where, float_dtype(images)) if out is None else out[:, columns]
                start = 0
                for values in tiles(columns):
                    block[start : start + len(values)] = values.to(where)
                    start += len(values)
                    bar.update(values.numel())
                yield block

    def _tiles(self, images: Values, dtype: np.dtype, columns: slice) -> Iterator[torch.Tensor]:
        """Some columns of the features, from top to bottom. A tensor is already prepared."""
        backend, device = self._choose_backend()
        width, n_columns = self._network_width(), columns.stop - columns.start
        networks = self._networks(
            slice(columns.start // width, math.ceil(columns.stop / width)), device
        )
        mean, scale = (
            plain if learned is None else upload(learned[columns], device, self.precision)
            for plain, learned in ((0, self.mean_), (1, self.scale_))
        )
        tile_rows = TILE_VALUES // max(math.prod(self.image_shape_) * 2 // 3, n_columns)
        if device.type == "cuda":
            # Each tile costs some launches and a wait for its spot check.
            tile_rows = tile_rows * min(_GPU_TILES, gpu_tile_bytes(device) // (64 * TILE_VALUES))
        else:
            flops = len(networks.filters[0]) * sum(layer.flops for layer in self._layers())
            tile_rows = min(
                tile_rows, _FLOPS_PER_THREAD_AND_TILE * torch.get_num_threads() // flops
            )
        group, n_outputs = (
            backend.IMAGES_PER_GROUP,
            self.n_networks_ * len(window_names(self.windows_)),
        )
        settings = self.bias_, self.invariance_, backend.run_networks
        for rows in spans(len(images), max(1, tile_rows // group) * group):
            tile = images[rows]
            tile = (
                self._prepare(tile, dtype, device)
                if isinstance(tile, np.ndarray)
                else tile.to(device)
            )
            with full_precision(device):
                outputs = network_features(
                    tile, networks, *settings, len(tile) < group, backend.MAKES_VIEWS
                )
            yield outputs[:, :n_columns].div_(math.sqrt(n_outputs)).sub_(mean).div_(scale)

    @torch.inference_mode(False)  # The cached weights also serve gradients.
    def _networks(self, which: slice, device: torch.device) -> Networks:
        if kept := self._cache.get(key := f"networks {which} {device} {self.precision}"):
            return kept
        convert = partial(upload, device=device, dtype=self.precision)
        filters = [convert(self._filters(depth, which)) for depth in range(len(self._layers()))]
        offsets = [convert(stack[which]) for stack in self.offsets_] if self.offsets_ else None
        networks = Networks(filters, offsets, self.layout_, self.windows_)
        if device == HOST and self._has_few_weights():
            self._cache[key] = networks
        return networks

    def _has_few_weights(self) -> bool:
        return (
            self.n_networks_ * sum(layer.n_weights for layer in self._layers())
            <= _MOST_CACHED_WEIGHTS
        )

    def _prepare(self, images: np.ndarray, dtype: np.dtype, device: torch.device) -> torch.Tensor:
        # Integers with a large offset need float64 until it is taken off.
        dtype, channels = np.result_type(images, dtype, self.precision), self._channels()
        prepared = empty(images.shape, device, dtype)
        for rows in spans(len(images), band_values(device) // images[0].size):
            band = prepared[rows].copy_(to_tensor(images[rows], device, dtype))
            band = channels.prepare(band, self.scale_channels_) if channels else band
            torch.div(band, self.input_scale_, out=prepared[rows])
        return prepared


def _is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == "auto"
