"""The named kinds of nuisance: random changes of one image (channels, height, width) or volume.

Each channel comes with its darkest usual value at 0 and a standard deviation of 1, so no kind
depends on a unit. `white` is its brightest usual value. A signal is one pixel wide. A volume's
slices all change alike.
"""

from collections.abc import Callable
from io import BytesIO
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import RandomState
from PIL import Image
from scipy.ndimage import gaussian_filter
from torch.nn.functional import affine_grid, grid_sample


def focus(image: np.ndarray, white: np.ndarray, random: RandomState) -> np.ndarray:
    return _blurred(image, random.uniform(0.45, 0.8))


def exposure(image: np.ndarray, white: np.ndarray, random: RandomState) -> np.ndarray:
    """Less light, another gamma or more light, which at times also falls off across the image."""
    if random.rand() < 0.3:
        down, across = (np.linspace(-1, 1, side) * (side > 1) for side in image.shape[-2:])
        slopes, falloff = random.uniform(-0.15, 0.15, 2), random.uniform(0, 0.3)
        tilt = np.add.outer(slopes[0] * down, slopes[1] * across)
        image = image * np.exp(tilt - falloff * np.add.outer(down**2, across**2))
    if (draw := random.rand()) < 0.35:
        return white * (image / white) ** np.exp(random.choice([-1, 1]) * random.uniform(0.2, 0.4))
    return image * np.exp(
        random.uniform(-0.55, -0.2) if draw < 0.85 else random.uniform(0.15, 0.35)
    )


def noise(image: np.ndarray, white: np.ndarray, random: RandomState) -> np.ndarray:
    return image + random.uniform(0.06, 0.16) * random.standard_normal(image.shape)


def colour(image: np.ndarray, white: np.ndarray, random: RandomState) -> np.ndarray:
    """Another balance of the channels, and another strength and sharpness of their differences."""
    image = image * np.exp(random.uniform(-0.1, 0.1, len(image))).reshape(white.shape)
    grey, saturation = image.mean(axis=0), np.exp(random.uniform(-0.3, 0.3))
    return grey + saturation * _blurred(image - grey, random.uniform(0, 2))


def geometry(image: np.ndarray, white: np.ndarray, random: RandomState) -> np.ndarray:
    """A small turn, zoom, stretch and shift. A volume also moves in depth, by up to a quarter."""
    height, width = image.shape[-2:]
    angle = random.uniform(-0.12, 0.12) * min(1, 2 * min(height, width) / max(height, width))
    cos, sin = np.cos(angle), np.sin(angle)
    zooms = np.exp(random.uniform(-0.15, 0.08) + random.uniform(-0.08, 0.08, (2, 1)))
    linear = zooms * [[cos, -sin * height / width], [sin * width / height, cos]]
    matrix = torch.from_numpy(np.column_stack([linear, random.uniform(-0.08, 0.08, 2)]))
    planes = torch.from_numpy(image).reshape(1, -1, height, width)
    grid = affine_grid(matrix[None], [*planes.shape], align_corners=False)
    image = grid_sample(planes, grid, "bicubic", "reflection", False).numpy().reshape(image.shape)
    if image.ndim == 3:
        return image
    return np.roll(image, round(random.uniform(-0.25, 0.25) * len(image[0])), axis=1)


def compression(image: np.ndarray, white: np.ndarray, random: RandomState) -> np.ndarray:
    """JPEG, of three channels as colour and of any others as grey."""
    levels, quality = np.rint(255 * image / white).astype(np.uint8), int(random.randint(40, 85))

    def decoded(pixels: np.ndarray) -> np.ndarray:
        Image.fromarray(pixels).save(file := BytesIO(), "JPEG", quality=quality)
        return np.asarray(Image.open(file))

    is_colour = len(image) == 3
    lossy = (
        decoded(levels.transpose(1, 2, 0)).transpose(2, 0, 1)
        if is_colour
        else [*map(decoded, levels)]
    )
    return image + (np.asarray(lossy, float) - levels) * white / 255


def _blurred(image: np.ndarray, deviation: float) -> np.ndarray:
    return gaussian_filter(image, deviation, mode="nearest", axes=(-2, -1))


class Kind(NamedTuple):
    """A change, its number of pairs, and whether it `suits` some channels and sides."""

    change: Callable[[np.ndarray, np.ndarray, RandomState], np.ndarray]
    n_pairs: int
    suits: Callable[[int, list[int]], bool] = lambda channels, sides: True


# The kinds that move the features in more directions get more pairs.
KINDS = {
    "focus": Kind(focus, 128, lambda channels, sides: max(sides) >= 4),
    "exposure": Kind(exposure, 176),
    "noise": Kind(noise, 96),
    "colour": Kind(colour, 32, lambda channels, sides: channels > 1),
    "geometry": Kind(geometry, 96, lambda channels, sides: max(sides) >= 4),
    "compression": Kind(
        compression,
        112,
        lambda channels, sides: len(sides) == 2 and 8 <= min(sides) <= max(sides) < 65_500,
    ),
}
