"""Many narrow networks as grouped convolutions: the plain twin of the fused kernel."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch.nn.functional import avg_pool2d, conv2d, pad

from ..._runtime.memory import gpu_tile_bytes, spans
from .._layout import POOL, Layer
from ._windows import Windows

IMAGES_PER_GROUP = 1
MAKES_VIEWS = False

# Narrow convolutions are bound by memory, so on a CPU a tile's activations should stay in cache.
_CPU_TILE_BYTES = 2**23
_CPU_NETWORKS_PER_TILE = 32
# Room for a layer's input and output, and for cuDNN's workspace.
_GPU_COPIES = 8


def run_networks(
    images: torch.Tensor,
    filters: Sequence[torch.Tensor],
    offsets: Sequence[torch.Tensor] | None,
    layers: Sequence[Layer],
    windows: Windows,
) -> torch.Tensor:
    """The last activations, pooled over each window: (images, networks, windows, c_out)."""
    images = images.contiguous(memory_format=torch.channels_last)
    outputs = images.new_empty(len(images), len(filters[0]), windows.count, layers[-1].out_channels)
    for rows, networks, banks, shifts in _tiles(images, filters, offsets, layers):
        outputs[rows, networks] = run_in_one_piece(images[rows], banks, shifts, layers, windows)
    return outputs


def run_backward(
    images: torch.Tensor,
    filters: Sequence[torch.Tensor],
    offsets: Sequence[torch.Tensor] | None,
    layers: Sequence[Layer],
    windows: Windows,
    gradients: torch.Tensor,
) -> torch.Tensor:
    """The images' gradients, from those of the outputs of `run_networks`."""
    result = torch.zeros_like(images)
    for rows, networks, banks, shifts in _tiles(images, filters, offsets, layers):
        with torch.enable_grad():
            tile = images[rows].detach().requires_grad_()
            outputs = run_in_one_piece(tile, banks, shifts, layers, windows)
        result[rows] += torch.autograd.grad(outputs, tile, gradients[rows, networks])[0]
    return result


def _tiles(
    images: torch.Tensor,
    filters: Sequence[torch.Tensor],
    offsets: Sequence[torch.Tensor] | None,
    layers: Sequence[Layer],
) -> Iterator[tuple[slice, slice, list[torch.Tensor], list[torch.Tensor]]]:
    """Each tile's images and networks, and those networks' filters and offsets."""
    n_networks = len(filters[0])
    if images.device.type == "cpu":
        tile_bytes, most_networks = _CPU_TILE_BYTES, _CPU_NETWORKS_PER_TILE
    else:
        tile_bytes, most_networks = gpu_tile_bytes(images.device) // _GPU_COPIES, n_networks
    pairs_per_tile = max(1, tile_bytes // (_widest_activation(layers) * images.element_size()))
    networks_per_tile = min(n_networks, most_networks, pairs_per_tile)
    for networks in spans(n_networks, networks_per_tile):
        banks, shifts = ([stack[networks] for stack in at or ()] for at in (filters, offsets))
        for rows in spans(len(images), pairs_per_tile // networks_per_tile):
            yield rows, networks, banks, shifts


def run_in_one_piece(
    activations: torch.Tensor,
    filters: Sequence[torch.Tensor],
    offsets: Sequence[torch.Tensor] | None,
    layers: Sequence[Layer],
    windows: Windows,
) -> torch.Tensor:
    """`run_networks` without tiles, which can be differentiated and exported."""
    for depth, layer in enumerate(layers):
        offset = offsets[depth].flatten() if offsets else None
        activations = run_layer(activations, filters[depth].flatten(0, 1), offset, layer)
    return windows.pool(activations).unflatten(1, (-1, layers[-1].out_channels)).transpose(2, 3)


def run_layer(
    activations: torch.Tensor, bank: torch.Tensor, offset: torch.Tensor | None, layer: Layer
) -> torch.Tensor:
    """One layer of many networks, whose channels lie side by side."""
    groups = activations.shape[1] // bank.shape[1]
    activations = conv2d(activations, bank, offset, layer.step, 1, groups=groups).relu_()
    if layer.pooling == POOL:
        return 4 * avg_pool2d(_with_even_sides(activations), 2)
    return _blur(activations) if layer.is_blurred else activations


def workspace_bytes(layers: Sequence[Layer]) -> int:
    """What the smallest tile needs: a layer's input, output and unfolded input, in float64."""
    first = layers[0]
    return 11 * 8 * max(_widest_activation(layers), first.in_channels * first.height * first.width)


def _with_even_sides(activations: torch.Tensor) -> torch.Tensor:
    height, width = activations.shape[2:]
    return (
        pad(activations, (0, width % 2, 0, height % 2)) if height % 2 or width % 2 else activations
    )


def _blur(activations: torch.Tensor) -> torch.Tensor:
    channels, activations = activations.shape[1], _with_even_sides(activations)
    taps = activations.new_tensor([1, 3, 3, 1]) / 8
    bank = torch.outer(taps, taps).expand(channels, 1, 4, 4)
    return conv2d(activations, bank, stride=2, padding=1, groups=channels)


def _widest_activation(layers: Sequence[Layer]) -> int:
    return max(layer.out_channels * math.prod(layer.convolved_sides) for layer in layers)
