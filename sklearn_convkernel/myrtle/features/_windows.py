"""Pooling a network's last activations over windows of the image."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

# The outputs of each kind of window, in the order in which they come.
WINDOW_COUNTS = {"mean": 1, "quadrants": 4, "max": 1}

# Centres and standard deviations of the Gaussian windows, as shares of a side.
_HALVES = np.array([0.28, 0.72]), 0.18
_QUARTERS = np.array([0.125, 0.375, 0.625, 0.875]), 0.12


class Windows(NamedTuple):
    """Weights (windows, height, width) that each sum to 1, and whether the maximum follows."""

    weights: np.ndarray
    has_max: bool

    @classmethod
    def of(cls, names: Sequence[str], height: int, width: int) -> "Windows":
        maps = [np.ones((int("mean" in names), height, width))]
        if "quadrants" in names:
            maps.append(_quadrants(height, width))
        weights = np.concatenate(maps)
        return cls(weights / weights.sum(axis=(1, 2), keepdims=True), "max" in names)

    @property
    def count(self) -> int:  # type: ignore[override]
        return len(self.weights) + self.has_max

    def pool(self, planes: torch.Tensor) -> torch.Tensor:
        """From (..., height, width) to (..., windows)."""
        flat = planes.flatten(-2)
        weights = torch.from_numpy(self.weights).to(planes.device, planes.dtype)
        # Exported from one image, a product of more axes would fix the number of images.
        means = (flat.flatten(0, -2) @ weights.flatten(1).T).unflatten(0, flat.shape[:-1])
        return torch.cat([means, flat.amax(-1, keepdim=True)], -1) if self.has_max else means


def check_windows(windows: Any) -> tuple[str, ...]:
    """The names in their standard order."""
    names = [windows] if isinstance(windows, str) else windows
    if (
        not isinstance(names, Sequence)
        or not names
        or any(n not in [*WINDOW_COUNTS] for n in names)
    ):
        raise ValueError(
            f"windows must be 'auto', or one or more of {', '.join(map(repr, WINDOW_COUNTS))}; "
            f"got {windows!r}."
        )
    return tuple(name for name in WINDOW_COUNTS if name in names)


def window_names(windows: Sequence[str]) -> list[str]:
    """The kind of each of a network's pooled outputs."""
    return [name for name in windows for _ in range(WINDOW_COUNTS[name])]


def _quadrants(height: int, width: int) -> np.ndarray:
    """A signal has no quadrants, and gets four windows along its length."""
    if min(height, width) == 1:
        return _bells(height * width, *_QUARTERS).reshape(4, height, width)
    rows, columns = _bells(height, *_HALVES), _bells(width, *_HALVES)
    return np.einsum("ay,bx->abyx", rows, columns).reshape(4, height, width)


def _bells(side: int, centres: np.ndarray, deviation: float) -> np.ndarray:
    return np.exp(-0.5 * (((np.arange(side) + 0.5) / side - centres[:, None]) / deviation) ** 2)
