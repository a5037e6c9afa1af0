"""The fused CUDA path: lays out the activations, and launches a kernel for each layer."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch.nn.functional import pad

from ..._runtime.device import upload
from ..._runtime.memory import gpu_tile_bytes, spans
from .._backends import guarded
from .._layout import BLUR, POOL, STRIDE, Layer
from . import _torch_networks
from ._cuda_kernel import convolve, pool_windows
from ._windows import Windows

IMAGES_PER_GROUP = 128
MAKES_VIEWS = False
_MOST_PER_GRID_AXIS = 2**16 - 1
# For each kind of pooling: a strip's rows, its most output channels, and a program's warps.
_STRIPS = {BLUR: (8, 2, 4), POOL: (4, 8, 4), STRIDE: (4, 2, 4), None: (2, 8, 1)}

run_backward = _torch_networks.run_backward


def run_networks(
    images: torch.Tensor,
    filters: Sequence[torch.Tensor],
    offsets: Sequence[torch.Tensor] | None,
    layers: Sequence[Layer],
    windows: Windows,
) -> torch.Tensor:
    """The last activations, pooled over each window: (images, networks, windows, c_out)."""
    arguments = images, filters, offsets, layers, windows

    def at_both_ends(outputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        rows, networks = (slice(None, None, max(1, n - 1)) for n in outputs.shape[:2])
        banks, shifts = ([stack[networks] for stack in at or ()] for at in (filters, offsets))
        expected = _torch_networks.run_in_one_piece(images[rows], banks, shifts, layers, windows)
        return outputs[rows, networks], expected

    fused, twin = (partial(run, *arguments) for run in (_run_fused, _torch_networks.run_networks))
    return guarded("features", images.device, fused, twin, at_both_ends)


def workspace_bytes(layers: Sequence[Layer]) -> int:
    """What one network needs for one block of images: a later layer's input and output."""
    outputs = [layer.out_channels * math.prod(layer.output_sides) for layer in layers]
    return (
        4 * IMAGES_PER_GROUP * max(map(sum, zip(outputs, [*outputs[1:], outputs[-1]], strict=True)))
    )


def _run_fused(
    images: torch.Tensor,
    filters: Sequence[torch.Tensor],
    offsets: Sequence[torch.Tensor] | None,
    layers: Sequence[Layer],
    windows: Windows,
) -> torch.Tensor:
    n_images, n_networks = len(images), len(filters[0])
    padded = pad(images, (0, 0, 0, 0, 0, 0, 0, -n_images % IMAGES_PER_GROUP))
    blocks = padded.unflatten(0, (-1, 1, IMAGES_PER_GROUP)).movedim(2, -1).contiguous()
    offsets = offsets or [stack.new_zeros(stack.shape[:2]) for stack in filters]
    # The added zero keeps the array from being empty where the maximum is the only window.
    weights = upload(np.append(windows.weights, 0), images.device, np.float32)
    per_tile = gpu_tile_bytes(images.device) // workspace_bytes(layers)
    per_tile = max(1, min(per_tile, _MOST_PER_GRID_AXIS))
    networks_per_tile = min(n_networks, per_tile)
    shape = n_networks, windows.count, layers[-1].out_channels
    outputs = images.new_empty(len(blocks), IMAGES_PER_GROUP, *shape)
    with torch.cuda.device_of(images):
        for networks in spans(n_networks, networks_per_tile):
            for rows in spans(len(blocks), per_tile // networks_per_tile):
                activations = blocks[rows]
                for bank, offset, layer in zip(filters, offsets, layers, strict=True):
                    activations = _run_layer(activations, bank[networks], offset[networks], layer)
                pooled = _pool(activations, weights, windows)
                outputs[rows, :, networks] = pooled.permute(0, 4, 1, 3, 2)
    return outputs.flatten(0, 1)[:n_images]


def _run_layer(
    activations: torch.Tensor, bank: torch.Tensor, offset: torch.Tensor, layer: Layer
) -> torch.Tensor:
    n_blocks, n_groups = activations.shape[:2]
    shape = n_blocks, len(bank), layer.out_channels, *layer.output_sides, IMAGES_PER_GROUP
    # The first layers all read the same image, so they run as one wide layer.
    c_out, target = offset.numel() // n_groups, activations.new_empty(shape)
    most_rows, most_outputs, n_warps = _STRIPS[layer.pooling]
    height = layer.convolved_sides[0]
    rows, outputs = min(most_rows, height + height % 2), math.gcd(c_out, most_outputs)
    convolve[math.ceil(height / rows) * c_out // outputs, n_groups, n_blocks](
        activations,
        bank.contiguous(),
        offset.contiguous(),
        target,
        c_out,
        C_IN=layer.in_channels,
        IN_HEIGHT=layer.height,
        IN_WIDTH=layer.width,
        STEP=layer.step,
        POOLED=layer.pooling == POOL,
        BLURRED=layer.is_blurred,
        ROWS=rows,
        OUTPUTS=outputs,
        IMAGES=IMAGES_PER_GROUP,
        num_warps=n_warps,
        num_stages=1,
    )
    return target


def _pool(activations: torch.Tensor, weights: torch.Tensor, windows: Windows) -> torch.Tensor:
    *planes, height, width, _ = activations.shape
    pooled = activations.new_empty(*planes, windows.count, IMAGES_PER_GROUP)
    pool_windows[(math.prod(planes),)](
        activations,
        weights,
        pooled,
        AREA=height * width,
        MEANS=len(windows.weights),
        HAS_MAX=int(windows.has_max),
        IMAGES=IMAGES_PER_GROUP,
        num_warps=1,
    )
    return pooled
