"""Many narrow networks as grouped convolutions: the plain twin of the fused kernel."""

from collections.abc import Sequence

import torch
from torch.nn.functional import avg_pool2d, conv2d

from .._common.memory import gpu_tile_bytes, spans
from ._layout import Layer

IMAGES_PER_GROUP = 1

# Narrow convolutions are bound by memory, so on a CPU a tile's activations should stay in cache.
_CPU_TILE_BYTES = 2**23
_CPU_NETWORKS_PER_TILE = 32
# Room for a layer's input and output, and for cuDNN's workspace.
_GPU_COPIES = 8


def run_networks(
    images: torch.Tensor, filters: Sequence[torch.Tensor], layers: Sequence[Layer]
) -> torch.Tensor:
    """Each network's last activations, summed over the image: (n_images, n_networks, c_out)."""
    n_networks = len(filters[0])
    if images.device.type == "cpu":
        tile_bytes, most_networks = _CPU_TILE_BYTES, _CPU_NETWORKS_PER_TILE
    else:
        tile_bytes, most_networks = gpu_tile_bytes(images.device) // _GPU_COPIES, n_networks
    pairs_per_tile = max(1, tile_bytes // (_widest_activation(layers) * images.element_size()))
    networks_per_tile = min(n_networks, most_networks, pairs_per_tile)

    images = images.contiguous(memory_format=torch.channels_last)
    outputs = images.new_empty(len(images), n_networks, layers[-1].out_channels)
    for networks in spans(n_networks, networks_per_tile):
        banks = [
            stack[networks].flatten(0, 1).contiguous(memory_format=torch.channels_last)
            for stack in filters
        ]
        for rows in spans(len(images), pairs_per_tile // networks_per_tile):
            outputs[rows, networks] = _run_tile(images[rows], banks, layers)
    return outputs


def workspace_bytes(layers: Sequence[Layer]) -> int:
    """What the smallest tile needs: a layer's input, output and unfolded input, in float64."""
    first = layers[0]
    return 11 * 8 * max(_widest_activation(layers), first.in_channels * first.height * first.width)


def _run_tile(
    activations: torch.Tensor, banks: Sequence[torch.Tensor], layers: Sequence[Layer]
) -> torch.Tensor:
    for bank, layer in zip(banks, layers, strict=True):
        groups = activations.shape[1] // layer.in_channels
        activations = conv2d(activations, bank, padding=1, groups=groups).relu_()
        if layer.pooled:
            activations = avg_pool2d(activations, 2, ceil_mode=True, divisor_override=1)
    return activations.sum(dim=(2, 3)).unflatten(1, (-1, layers[-1].out_channels))


def _widest_activation(layers: Sequence[Layer]) -> int:
    return max(layer.out_channels * layer.height * layer.width for layer in layers)
