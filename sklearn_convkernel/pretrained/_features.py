"""The PretrainedFeatures estimator."""

import copy
import math
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
from sklearn.utils.validation import check_is_fitted

from .._pixels.channels import sample_images
from .._pixels.image_step import ImageStep, scaled_axes
from .._runtime.device import empty, float_dtype, resolve_device, to_numpy, to_tensor
from .._runtime.lazy import Samples
from .._runtime.memory import HOST, TILE_VALUES, require_memory, spans
from .._runtime.precision import full_precision, has_fast_bfloat16
from .._runtime.progress import Verbose, progress
from .._sklearn.estimator import all_or_nothing, public
from .._sklearn.parameters import check_choice, check_integer, check_verbose
from ._bands import mix_bands
from ._module import Depths, PretrainedNetwork
from ._networks import automatic_size, candidate_layers, hash_weights, input_channels, load_network

_N_DEPTHS = 4
# More images give no better model.
_IMAGES_TO_STANDARDISE = 64
# Added to each variance, as a share of its layer's median, so that a rare unit is not blown up.
_FLOOR = 0.5
# The pixels of a batch, at the network's size. On a CPU, the activations should stay in cache.
_BATCH_PIXELS = {"cpu": 2**18, "cuda": 2**22}
# A smaller network spends more on converting to bfloat16 than it saves.
_FEWEST_BFLOAT16_WEIGHTS = 10**6


@public
class PretrainedFeatures(ImageStep):
    """Features of images from a frozen, pretrained network, taken at several depths.

    They are the network's output, and the mean and the standard deviation over the positions of
    each channel of four layers. Each is standardised, and their variances sum to under 1.

    Images are `(n, h, w)`, `(n, h, w, c)` or `(n, c, h, w)`, in any unit, and their pixels may be
    NaN or masked. Each band is scaled to mean 0 and variance 1. If the network takes another number
    of channels, it gets the bands' principal components: as many as hold 99% of the variance, in
    up to four passes.

    Parameters
    ----------
    network : str, path or torch.nn.Module, default=None
        A timm name such as "vit_small_patch14_dinov2.lvd142m", whose weights are downloaded once;
        a folder with such a network's `config.json` and `model.safetensors`; or a module that
        takes images `(n, c, h, w)`, of which a copy is used. Names and folders need timm.
    size : int or "auto", default="auto"
        The side of the square to which images are resized. For timm's and torchvision's networks,
        "auto" is 224 for a transformer, and otherwise the images' side, but at least 128 and at
        most what the network was trained at. Any other module gets the images as they are.
    layers : "auto" or list of str, default="auto"
        Names from the network's `named_modules`. "auto" takes four, from early to late.
    precision : {"auto", "float32", "bfloat16"}, default="auto"
        The network's arithmetic. "auto" is bfloat16 where that is faster, except for float64
        images. The result is float64 for float64 input and float32 for all other input.
    image_shape : tuple of int, default=None
        For flat rows, the argument of `row.reshape`. Without it, a row of up to 32 values is
        one pixel with that many channels, and a wider row is refused.
    data_format : {"auto", "channels_first", "channels_last"}, default="auto"
        "auto" takes as channels the one end axis that has size 1, 3 or 4, or lies beside two equal
        sides. Where those rules disagree or say nothing, it raises.
    device : str, default="auto"
        "cpu", "cuda" or "cuda:<n>". "auto" is CUDA where there is one.
    verbose : bool or "auto", default="auto"
        Show a progress bar. "auto" does so for long work in a terminal or a notebook.

    Attributes
    ----------
    weights_hash_ : str
        The SHA-256 of the weights. A saved model loads `network` again, and refuses other ones.
    size_ : tuple of int
        The height and width that the network sees.
    layers_ : list of str
        The layers that are used.
    channels_ : dict
        Statistics of each band: its "mean", which missing pixels get, its "scale", and the
        limits "low" and "high" past which a value is an outlier.
    mixing_ : ndarray of shape (n_passes * n_network_channels, n_bands)
        What the network's channels are made of.
    mean_, scale_ : ndarray of shape (n_features,)
        What is taken off each feature, and what it is then divided by.
    n_features_out_ : int
        The number of features.
    input_shape_, image_shape_ : tuple of int
        The shape of a sample as it was given to `fit`, and its channels, height and width.
    axes_ : tuple
        Its shape once unfolded, its channel axis or None, and its number of axes in space.
    n_features_in_ : int
        The number of values in a sample.

    Examples
    --------
    >>> import torch
    >>> from sklearn.datasets import load_digits
    >>> from sklearn_convkernel import PretrainedFeatures
    >>> network = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU())
    >>> PretrainedFeatures(network).fit_transform(load_digits().images[:10]).shape
    (10, 48)
    """

    reads_in_parts, learns_from_labels = True, False

    def __init__(
        self,
        network: Any = None,
        *,
        size: int | str = "auto",
        layers: str | Sequence[str] = "auto",
        precision: str = "auto",
        image_shape: Sequence[int] | None = None,
        data_format: str = "auto",
        device: str = "auto",
        verbose: Verbose = "auto",
    ) -> None:
        self.network = network
        self.size = size
        self.layers = layers
        self.precision = precision
        self.image_shape = image_shape
        self.data_format = data_format
        self.device = device
        self.verbose = verbose

    @all_or_nothing
    @torch.inference_mode(False)  # The network that is kept also serves gradients.
    def fit(self, X: Any, y: Any = None) -> Self:
        """Load the network, and learn the scales of the bands and of the features.

        Parameters
        ----------
        X : array-like of shape (n_images, ...)
        y : ignored
        """
        check_integer("size", self.size, 1, or_else="auto")
        check_choice("precision", self.precision, ("auto", "float32", "bfloat16"))
        check_verbose(self.verbose)
        device, images = resolve_device(self.device), self._fit_shapes(X, y)[1]
        network = load_network(self.network)
        self.weights_hash_ = hash_weights(network)
        is_auto = isinstance(self.size, str)
        self.size_ = automatic_size(network, images.shape[2:]) if is_auto else (int(self.size),) * 2
        self._fit_channels(images, scaled_axes(images, None))
        sample = sample_images(images, _IMAGES_TO_STANDARDISE)
        self.mixing_ = mix_bands(to_numpy(self._scaled(sample, HOST)), input_channels(network))
        depths = self._depths(network, self._asked_layers(network)).to(device)
        self._fit_scales(depths, sample, device)
        self._cache[f"module {device}"] = PretrainedNetwork(self, depths).to(device)
        return self

    def transform(self, X: Any) -> np.ndarray:
        """Compute the features of the images.

        Parameters
        ----------
        X : array-like of shape (n_images, ...)

        Returns
        -------
        features : ndarray of shape (n_images, n_features)
        """
        return to_numpy(self._features(X, HOST))

    def iter_blocks(self, X: Any, device: str | None = None) -> Iterator[Any]:
        """Yield `transform(X)` as one block, since one pass of the network gives all the columns.

        Parameters
        ----------
        X : array-like of shape (n_images, ...)
        device : str, default=None
            Yield a tensor on this device, in place of an array.

        Yields
        ------
        block : ndarray or tensor of shape (n_images, n_features)
        """
        block = self._features(X, HOST if device is None else resolve_device(device))
        yield to_numpy(block) if device is None else block

    def to_torch(self) -> torch.nn.Module:
        """`transform` as a float32 torch module, which can be differentiated and exported.

        Returns
        -------
        module : torch.nn.Module
        """
        check_is_fitted(self)
        return copy.deepcopy(self._module(resolve_device(self.device))).cpu()

    def _asked_layers(self, network: torch.nn.Module) -> list[str]:
        if isinstance(self.layers, str) and self.layers == "auto":
            return candidate_layers(network)
        names = dict(network.named_modules())
        if isinstance(self.layers, str) or not all(name in names for name in self.layers):
            raise ValueError(
                f"layers must be 'auto' or a list of names from the network's named_modules, such "
                f"as {candidate_layers(network)[-2:]}; got {self.layers!r}."
            )
        return list(self.layers)

    def _fit_scales(self, depths: Depths, sample: np.ndarray, device: torch.device) -> None:
        """Also settles the layers, since only a pass shows which of them give maps."""
        try:
            batches = [output for _, output in self._run(depths, sample, device)]
        except (RuntimeError, AssertionError) as error:
            error.add_note(
                f"The network was given images (n, {depths.width}, {self.size_[0]}, "
                f"{self.size_[1]}). If it needs others, use PretrainedFeatures(network, size=...)."
            )
            raise
        names = [name for name in batches[0] if name]
        if isinstance(self.layers, str):
            names = _spread_over_depth([name for name in names if len(batches[0][name]) > 1])
        depths.layers = self.layers_ = names
        moments = [
            torch.var_mean(torch.cat(parts).double(), dim=0, correction=0)
            for name in (*names, "")
            for parts in zip(*(batch[name] for batch in batches), strict=True)
        ]
        variances = to_numpy(torch.cat([at + _FLOOR * at.median() for at, _ in moments]))
        self.mean_ = to_numpy(torch.cat([mean for _, mean in moments])).astype(np.float32)
        self.n_features_out_ = len(variances)
        # What differs between the images by rounding alone says nothing of any scale.
        variances[variances <= np.square(1e-6 * self.mean_)] = 1
        self.scale_ = np.sqrt(len(variances) * variances).astype(np.float32)

    def _depths(self, network: Any, layers: list[str]) -> Depths:
        if hasattr(network, "set_input_size"):
            network.set_input_size(img_size=self.size_)
        for weight in network.parameters():
            weight.requires_grad_(False)
        return Depths(network, layers, self.mixing_, input_channels(network), self.size_)

    @torch.inference_mode(False)
    def _module(self, device: torch.device) -> PretrainedNetwork:
        if (key := f"module {device}") not in self._cache:
            if hash_weights(network := load_network(self.network)) != self.weights_hash_:
                name = type(network).__name__ if hasattr(self.network, "forward") else self.network
                raise ValueError(
                    f"The weights of {str(name)!r} are not those that this PretrainedFeatures was "
                    "fitted with. Set its network to a folder with those weights, or fit it again."
                )
            self._cache[key] = PretrainedNetwork(self, self._depths(network, self.layers_)).to(
                device
            )
        return self._cache[key]

    def _features(self, X: Any, where: torch.device) -> torch.Tensor:
        images, device = self._read_images(X), resolve_device(self.device)
        shape, dtype = (len(images), self.n_features_out_), float_dtype(images)
        what = f"{shape[1]:,} features of {shape[0]:,} images"
        require_memory(math.prod(shape) * dtype.itemsize, where, what, "Pass fewer at a time.")
        module, features = self._module(device), empty(shape, where, dtype)
        for rows, values in self._run(module, images, device):
            features[rows] = values.to(where)
        return features

    def _run(
        self, module: Any, images: Samples, device: torch.device
    ) -> Iterator[tuple[slice, Any]]:
        """The output of `Depths` or a `PretrainedNetwork` for each batch."""
        n_pixels = math.prod(self.size_) * math.ceil(len(self.mixing_) / 3)
        n_rows = min(_BATCH_PIXELS[device.type] // n_pixels, TILE_VALUES // self.n_features_in_)
        is_worth_it = sum(at.numel() for at in module.parameters()) >= _FEWEST_BFLOAT16_WEIGHTS
        is_faster = is_worth_it and has_fast_bfloat16(device) and float_dtype(images) == np.float32
        narrows = self.precision == "bfloat16" or (self.precision == "auto" and is_faster)
        for rows in progress(spans(len(images), n_rows), "Pretrained features", self.verbose):
            batch = self._scaled(np.asarray(images[rows]), device)
            with (
                full_precision(device),
                torch.no_grad(),
                torch.autocast(device.type, torch.bfloat16, narrows),
            ):
                output = getattr(module, "of_images", module)(batch)
            yield rows, output

    def _scaled(self, images: np.ndarray, device: torch.device) -> torch.Tensor:
        # Integers with a large offset need float64 until it is taken off.
        pixels = to_tensor(images, device, np.promote_types(images.dtype, np.float32))
        channels: Any = self._channels()
        return channels.prepare(pixels.contiguous(), scale=True).float()


def _spread_over_depth(names: list[str]) -> list[str]:
    """Of five stages, the first is a stem that says little."""
    if len(names) <= _N_DEPTHS + 1:
        return names[-_N_DEPTHS:]
    return [names[math.ceil(len(names) * (k + 1) / _N_DEPTHS) - 1] for k in range(_N_DEPTHS)]
