"""Gram matrices at half the cost: torch has no symmetric matrix product."""

import torch

from .memory import spans

_BAND_ROWS = 512
_CONVOLVED_ROWS = 4096


def add_inner_products(sums: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    """Add `left @ right.T` to `sums`."""
    if sums.is_cuda or sums.dtype != torch.float32 or len(right) < _CONVOLVED_ROWS:
        sums.addmm_(left, right.T)
        return
    # On AMD processors, torch's 1x1 convolution has twice the speed of its matrix product.
    for part in spans(len(right), _CONVOLVED_ROWS):
        pixels = right[None, None, part].permute(0, 3, 1, 2)
        sums[:, part] += torch.conv2d(pixels, left[:, :, None, None])[0, :, 0]


def add_lower_gram(gram: torch.Tensor, rows: torch.Tensor) -> None:
    """Add `rows @ rows.T` to the lower triangle of `gram`. The upper one is left undefined."""
    for band in spans(len(rows), _BAND_ROWS):
        gram[band, : band.stop].addmm_(rows[band], rows[: band.stop].T)


def mirror_lower(gram: torch.Tensor) -> None:
    """Complete what `add_lower_gram` has summed."""
    for band in spans(len(gram), _BAND_ROWS):
        gram[: band.start, band] = gram[band, : band.start].T
