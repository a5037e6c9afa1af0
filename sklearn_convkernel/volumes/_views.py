"""A volume's views along each axis, and the pooling of their features."""

import math
from collections.abc import Sequence

import torch

N_SLABS = 6
# With the mean, these tell an object near either end of the depth from one in the middle.
_N_DEPTH_WAVES = 2


def views_along(volumes: torch.Tensor, axis: int, n_slabs: int, extremes: bool) -> torch.Tensor:
    """From volumes (n, c, d, h, w) to images (n * views, k c, ...) of each whole and its slabs.

    The channels are the mean, which shows thick things, and any `extremes`, which show thin ones.
    """
    side, dim = volumes.shape[2 + axis], 2 + axis
    count = min(n_slabs, side)
    # Slabs that do not divide the side overlap, so that a mirror image has the same ones.
    ends = [(side * index // count, -(-side * (index + 1) // count)) for index in range(count)]
    slabs = [volumes.narrow(dim, start, stop - start) for start, stop in ends]
    parts = []
    for project in (torch.mean, torch.amax, torch.amin) if extremes else (torch.mean,):
        own = torch.stack([project(slab, dim) for slab in slabs], dim=1)
        if count > 1:
            # The mean of overlapping slabs would weigh the slices unevenly.
            whole = volumes.mean(dim) if project is torch.mean else project(own, 1)
            own = torch.cat([whole[:, None], own], dim=1)
        parts.append(own)
    return torch.cat(parts, dim=2).flatten(0, 1)


def count_views(side: int, n_slabs: int) -> int:
    return count + 1 if (count := min(n_slabs, side)) > 1 else 1


def pooled(
    features: Sequence[torch.Tensor], keep_depth: bool, sides_are_alike: bool
) -> list[list[torch.Tensor]]:
    """Each axis's (n, views, columns) as parts (n, columns). Any past three tell depth."""
    parts = [
        [at[:, 0], at[:, 1:].mean(dim=1), at[:, 1:].amax(dim=1)] if at.shape[1] > 1 else [at[:, 0]]
        for at in features
    ]
    slabs = features[0][:, 1:]
    for wave in range(1, min(slabs.shape[1], 1 + _N_DEPTH_WAVES) * keep_depth):
        places = (torch.arange(slabs.shape[1], device=slabs.device) + 0.5) / slabs.shape[1]
        parts[0].append((slabs * (math.pi * wave * places).cos()[:, None]).mean(dim=1))
    return [parts[0], [*map(torch.add, *parts[1:])]] if sides_are_alike else parts
