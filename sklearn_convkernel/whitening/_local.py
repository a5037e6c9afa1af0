"""Local whitening: one small convolution, the centre row of the ZCA matrix of patches.

The filter is even along both axes and the borders are mirrored. It therefore commutes with flips,
and the DCT-II turns it into one symmetric matrix per frequency, which gives its inverse.
"""

from typing import NamedTuple

import numpy as np
import torch
from scipy.fft import dctn, idctn
from torch.nn.functional import conv2d

# The most channels for a radius of 2 and of 1. The covariance's side is channels * patch pixels.
_MOST_CHANNELS = 24, 128
_PATCH_VALUES = 2**21
_FEWEST_PATCHES = 2**13
# Keeps the gain finite along directions in which the patches never vary.
_LEAST_RIDGE = 1e-8
_CHECKED_FREQUENCIES = 33


def patch_sides(channels: int, height: int, width: int) -> tuple[int, int]:
    radius = sum(channels <= most for most in _MOST_CHANNELS)
    return 2 * min(radius, (height - 1) // 2) + 1, 2 * min(radius, (width - 1) // 2) + 1


def learn_filter(images: torch.Tensor, regularization: float) -> torch.Tensor:
    """A filter (channels, channels, rows, columns) for centred float64 images (n, c, h, w)."""
    _, channels, height, width = images.shape
    rows, columns = patch_sides(channels, height, width)
    # In units of the largest value, the squares cannot overflow.
    unit = float(images.abs().max()) or 1.0
    covariance = _patch_covariance(images / unit, rows, columns)
    covariance = covariance.view((channels, rows, columns) * 2)
    covariance = (covariance + covariance.flip(1, 4)) / 2
    covariance = (covariance + covariance.flip(2, 5)) / 2
    if height == width:
        covariance = (covariance + covariance.permute(0, 2, 1, 3, 5, 4)) / 2

    variances, axes = torch.linalg.eigh(covariance.flatten(3).flatten(0, 2))
    ridge = max(regularization, _LEAST_RIDGE) * float(variances.mean()) or 1.0
    gains = (variances + ridge).rsqrt()
    centres = axes.unflatten(0, (channels, rows, columns))[:, rows // 2, columns // 2]
    taps = (centres * gains @ axes.T).unflatten(1, (channels, rows, columns))
    taps = (taps + taps.transpose(0, 1)) / 2

    # Cutting one row out of the matrix can take a frequency's gain to zero. Lift it back.
    n_points = _CHECKED_FREQUENCIES if max(rows, columns) > 3 else 2
    angles = torch.linspace(0, torch.pi, n_points, dtype=taps.dtype, device=taps.device)
    weakest = torch.linalg.eigvalsh(_symbols(taps, angles, angles)).min()
    taps[:, :, rows // 2, columns // 2].diagonal().add_((gains.min() - weakest).clamp(min=0))
    # Rounding must not leak into a constant channel, which the next step would scale up.
    varies = images.flatten(2).any(dim=(0, 2))
    coupled = varies & varies[:, None] | torch.eye(channels, dtype=torch.bool, device=taps.device)
    return taps * coupled[:, :, None, None] / unit


class LocalWhitening(NamedTuple):
    """A fitted map of images (n, c, h, w)."""

    mean: torch.Tensor
    taps: torch.Tensor

    def apply(self, images: torch.Tensor) -> torch.Tensor:
        images = images - self.mean[:, None, None]
        for axis in (2, 3):
            radius, side = self.taps.shape[axis] // 2, images.shape[axis]
            before, after = (
                images.narrow(axis, at, radius).flip(axis) for at in (0, side - radius)
            )
            images = torch.cat([before, images, after], axis)
        return conv2d(images.contiguous(memory_format=torch.channels_last), self.taps)

    def undo(self, images: torch.Tensor) -> torch.Tensor:
        """On the host."""
        spectra = torch.from_numpy(dctn(images.numpy(), axes=(2, 3)))
        down, across = (
            torch.arange(n, dtype=images.dtype, device=images.device) * torch.pi / n
            for n in images.shape[2:]
        )
        for angle, row in zip(down, spectra.permute(2, 3, 1, 0), strict=True):
            row.copy_(torch.linalg.solve(_symbols(self.taps, angle[None], across)[0], row))
        return torch.from_numpy(idctn(spectra.numpy(), axes=(2, 3))) + self.mean[:, None, None]


def _symbols(taps: torch.Tensor, down: torch.Tensor, across: torch.Tensor) -> torch.Tensor:
    """The filter's matrix at each pair of angular frequencies: (down, across, c, c)."""
    waves = [
        torch.outer(
            angles, torch.arange(side, dtype=taps.dtype, device=taps.device) - side // 2
        ).cos()
        for angles, side in zip((down, across), taps.shape[2:], strict=True)
    ]
    return torch.einsum("abyx,uy,vx->uvab", taps, *waves)


def _patch_covariance(images: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    patches = images.unfold(2, rows, 1).unfold(3, columns, 1).permute(0, 2, 3, 1, 4, 5)
    n_patches = patches.shape[:3].numel()
    count = max(_FEWEST_PATCHES, _PATCH_VALUES // patches.shape[3:].numel())
    if n_patches > count:
        chosen = np.random.RandomState(0).randint(n_patches, size=count)
        patches = patches[np.unravel_index(np.sort(chosen), patches.shape[:3])]
    flat = patches.reshape(min(n_patches, count), -1)
    return flat.T @ flat / len(flat)
