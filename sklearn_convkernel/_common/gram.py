"""Gram matrices at half the cost: torch has no symmetric matrix product."""

import torch

from .memory import spans

_BAND_ROWS = 512


def add_lower_gram(gram: torch.Tensor, rows: torch.Tensor) -> None:
    """Add `rows @ rows.T` to the lower triangle of `gram`. The upper one is left undefined."""
    for band in spans(len(rows), _BAND_ROWS):
        gram[band, : band.stop].addmm_(rows[band], rows[: band.stop].T)


def mirror_lower(gram: torch.Tensor) -> None:
    """Complete what `add_lower_gram` has summed."""
    for band in spans(len(gram), _BAND_ROWS):
        gram[: band.start, band] = gram[band, : band.start].T
