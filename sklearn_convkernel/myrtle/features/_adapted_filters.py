"""Random filters that are adapted to the training images, layer by layer and without labels.

A first filter is a patch of an image. A later one is a random draw, whitened against the patches
that it will see. Each is scaled to outputs of unit variance, and the last layers are centred, so
that none of their ReLUs is always on or always off.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch.nn.functional import normalize, pad

from ..._runtime.device import to_numpy, to_tensor
from ..._runtime.memory import TILE_VALUES, spans
from .._layout import Layer
from ._torch_networks import run_layer
from ._weights import draw_filters

_CANDIDATE_PATCHES = 8192
# The length of a first filter's random part, beside a patch of length 1.
_FIRST_NOISE = 0.6
_SHARE_OF_SUBSETS = 0.5
# Later layers see this many crops, whose last activations are at least four pixels wide.
_N_CROPS = 16
_LEAST_CROP_SIDE = 40
_N_PATCHES = 512
# The ridge on the patches' covariance, as a share of their mean variance.
_RIDGE = 1.0
_N_CENTRED_LAYERS = 2
_LEAST_VARIANCE = 1e-4


def adapt_filters(
    images: torch.Tensor, layers: Sequence[Layer], n_networks: int, bias: float, seed: int
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """For each layer, the filters (networks, c_out, c_in, 3, 3) and offsets (networks, c_out)."""
    first, first_offsets = _first_layer(images, layers[0], n_networks, bias, seed)
    crops = _random_crops(images, layers, np.random.RandomState([seed, 1]))
    filters = [np.empty((n_networks, at.out_channels, at.in_channels, 3, 3), "f4") for at in layers]
    offsets = [np.empty((n_networks, layer.out_channels), np.float32) for layer in layers]
    n_pixels, widest = crops[:, 0].numel(), 9 * max(layer.in_channels for layer in layers)
    n_values = layers[0].out_channels * n_pixels + widest * max(widest, min(n_pixels, _N_PATCHES))
    for networks in spans(n_networks, TILE_VALUES // n_values):
        activations = crops
        for depth, layer in enumerate(layers):
            if depth == 0:
                bank, offset = first[networks], first_offsets[networks]
            else:
                drawn = to_tensor(draw_filters(seed, depth, layer, networks), crops.device, "f4")
                places = np.random.RandomState([seed, 2, depth])
                patches = _random_patches(activations, _N_PATCHES, places)
                is_centred = depth >= len(layers) - _N_CENTRED_LAYERS
                bank, offset = _later_layer(drawn, patches, is_centred)
            filters[depth][networks], offsets[depth][networks] = to_numpy(bank), to_numpy(offset)
            if depth + 1 < len(layers):
                activations = run_layer(activations, bank.flatten(0, 1), offset.flatten(), layer)
    return filters, offsets


def _first_layer(
    images: torch.Tensor, layer: Layer, n_networks: int, bias: float, seed: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Patches drawn in proportion to their energy, with random signs and random offsets."""
    random = np.random.RandomState([seed, 0])
    patches = to_numpy(_random_patches(images, _CANDIDATE_PATCHES, random)).astype(np.float64)
    energies = np.square(patches).sum(axis=1) + np.finfo(np.float32).tiny
    places, signs, offsets = random.rand(n_networks * layer.out_channels, 3).T
    chosen = (energies.cumsum() / energies.sum())[:-1].searchsorted(places)
    bank = patches[chosen] * (np.sign(signs - 0.5) / np.sqrt(energies[chosen]))[:, None]
    bank += _FIRST_NOISE * draw_filters(seed, 0, layer, slice(0, n_networks)).reshape(bank.shape)
    bank *= _channel_subsets(len(bank), layer.in_channels, seed).repeat(9, axis=1)
    variances = (bank @ np.cov(patches.T, bias=True) * bank).sum(axis=1, keepdims=True)
    bank /= np.sqrt(variances + _LEAST_VARIANCE)
    shape = n_networks, layer.out_channels
    return (
        to_tensor(bank.reshape(*shape, -1, 3, 3), images.device, np.float32),
        to_tensor(bias * math.sqrt(12) * (offsets.reshape(shape) - 0.5), images.device, np.float32),
    )


def _channel_subsets(n_filters: int, n_channels: int, seed: int) -> np.ndarray:
    """Which channels each filter reads. Unless some read few, an irrelevant band blurs them all."""
    draws = np.random.RandomState([seed, 3]).rand(n_filters, 1 + n_channels)
    sizes = np.floor((n_channels + 1.0) ** (draws[:, :1] / _SHARE_OF_SUBSETS).clip(max=1))
    return draws[:, 1:].argsort(axis=1) < sizes


def _later_layer(
    drawn: torch.Tensor, patches: torch.Tensor, is_centred: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    patches = patches.unflatten(1, (len(drawn), -1)).transpose(0, 1)
    means = patches.mean(dim=1, keepdim=True)
    centred = patches - means
    covariances = centred.mT @ centred / patches.shape[1]
    ridged = covariances.clone()
    diagonals = ridged.diagonal(dim1=1, dim2=2)
    diagonals += _RIDGE * diagonals.mean(dim=1, keepdim=True) + _LEAST_VARIANCE
    # With C = L L^T, a draw times L^-1 has the covariance C^-1.
    factors = torch.linalg.cholesky(ridged)
    bank = torch.linalg.solve_triangular(factors, drawn.flatten(2), upper=False, left=False)
    bank = normalize(bank, dim=2)
    bank = bank * ((bank @ covariances * bank).sum(dim=2, keepdim=True) + _LEAST_VARIANCE).rsqrt()
    return bank.reshape(drawn.shape), -(bank * means).sum(dim=2) * is_centred


def _random_patches(
    images: torch.Tensor, count: int, random: np.random.RandomState
) -> torch.Tensor:
    """3x3 patches as a convolution with zero padding sees them: (at most count, channels * 9)."""
    n_images, _, height, width = images.shape
    n_places = n_images * height * width
    places = (
        np.sort(random.randint(n_places, size=count)) if n_places > count else np.arange(n_places)
    )
    image, top, left = np.unravel_index(places[:, None], (n_images, height, width))
    down, across = np.divmod(np.arange(9), 3)
    pixels = pad(images, (1, 1, 1, 1)).permute(0, 2, 3, 1)
    return pixels[image, top + down, left + across].mT.flatten(1)


def _random_crops(
    images: torch.Tensor, layers: Sequence[Layer], random: np.random.RandomState
) -> torch.Tensor:
    n_halvings = sum(layer.step * bool(layer.pooling) for layer in layers[:-1])
    height, width = (min(side, max(_LEAST_CROP_SIDE, 4 << n_halvings)) for side in images.shape[2:])
    crops = []
    for image in random.permutation(len(images))[: max(_N_CROPS, _N_PATCHES // (height * width))]:
        top, left = random.randint(np.subtract(images.shape[2:], (height, width)) + 1)
        crops.append(images[image, :, top : top + height, left : left + width])
    return torch.stack(crops).contiguous(memory_format=torch.channels_last)
