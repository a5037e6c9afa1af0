"""Random torch layers, and their matrices read off the layers themselves."""

import copy
import itertools
import math
import warnings

import numpy as np
import torch
from torch import nn

MODES = ("zeros", "zeros", "circular", "reflect", "replicate")


def seeded(layer, seed=0):
    """The layer with standard normal weights."""
    weights = np.random.default_rng(seed).standard_normal(layer.weight.shape)
    layer.weight.data.copy_(torch.from_numpy(weights))
    return layer


def random_layer(seed):
    """A float64 layer of any kind, and an input size that it runs on."""
    rng = np.random.default_rng(seed)
    while True:
        n_axes = rng.choice([1, 2, 2, 3])

        def draw(choices, n_axes=n_axes):
            return tuple(map(int, rng.choice(choices, n_axes)))

        groups = int(rng.choice([1, 1, 2, 3]))
        channels = map(int, groups * rng.integers(1, 4, 2))
        size = draw(range(1, (20, 9, 5)[n_axes - 1]))
        settings = {
            "kernel_size": draw(range(1, (7, 5, 4)[n_axes - 1])),
            "stride": draw([1, 1, 1, 2, 3]),
            "dilation": draw([1, 1, 1, 2, 3]),
            "padding": draw([0, 1, 1, 2, 3]),
            "groups": groups,
        }
        if rng.random() < 0.2:
            kind = f"ConvTranspose{n_axes}d"
            settings["output_padding"] = draw([0, 0, 1, 2])
        else:
            kind = f"Conv{n_axes}d"
            settings["padding_mode"] = str(rng.choice(MODES))
            if rng.random() < 0.4:
                settings |= {"padding": str(rng.choice(["same", "same", "valid"])), "stride": 1}
        layer = seeded(getattr(nn, kind)(*channels, dtype=torch.float64, **settings), seed)
        if runs(layer, size):
            return layer, size


def runs(layer, size):
    try:
        return run(layer, torch.zeros(1, layer.in_channels, *size)).numel() > 0
    except RuntimeError:
        return False


def run(layer, images):
    layer = copy.deepcopy(layer).double()
    layer.bias = None
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Using padding='same' with even kernel")
        return layer(images.double())


def jacobian(layer, size):
    n_inputs = layer.in_channels * math.prod(size)
    return run(layer, torch.eye(n_inputs).view(n_inputs, -1, *size)).flatten(1).T.numpy()


def singular_values(matrix):
    return np.linalg.svd(matrix, compute_uv=False)


def true_norm(layer, size):
    return singular_values(jacobian(layer, size))[0]


def distance(left, right):
    """The distance of two spectra, the shorter extended with zeros."""
    return math.hypot(*(a - b for a, b in itertools.zip_longest(left, right, fillvalue=0)))


def periodic_matrix(layer, size):
    """The layer's filter on a torus whose sides are the next multiples of the stride."""
    sides = [-(-side // stride) * stride for side, stride in zip(size, layer.stride, strict=True)]
    n_inputs = layer.in_channels * math.prod(sides)
    images = torch.eye(n_inputs, dtype=torch.float64).view(n_inputs, -1, *sides)
    for axis, side in enumerate(sides):
        reach = layer.dilation[axis] * (layer.kernel_size[axis] - 1)
        images = images.index_select(axis + 2, torch.arange(side + reach) % side)
    convolve = getattr(nn.functional, f"conv{len(size)}d")
    outputs = convolve(images, layer.weight, None, layer.stride, 0, layer.dilation, layer.groups)
    return outputs.flatten(1).T.detach().numpy()


def mean_over_shifts(layer, size):
    """Chan's circulant by its definition, for a layer with size / stride outputs."""
    outputs = [side // stride for side, stride in zip(size, layer.stride, strict=True)]
    blocks = jacobian(layer, size).reshape(-1, *outputs, layer.in_channels, *size)
    axes = [*range(1, len(size) + 1), *range(-len(size), 0)]
    shifted = [
        np.roll(blocks, [*shift, *np.multiply(shift, layer.stride)], axes)
        for shift in np.ndindex(*outputs)
    ]
    return np.mean(shifted, axis=0).reshape(-1, layer.in_channels * math.prod(size))
