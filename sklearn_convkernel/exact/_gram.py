"""A Gram matrix of any size, tile by tile."""

import math
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .._common.device import float_dtype, full_precision, give_back_gpu_memory, to_numpy
from .._common.memory import HOST, require_memory, spans
from .._common.progress import Verbose, progress
from ..myrtle._views import count_views
from ._checkpoint import load_tile, save_tile, tile_path
from ._operands import Backend, count_activations
from ._pairs import Block, Settings, count_right_views

# Checkpoints are found by their tiles' images, so these must not depend on the machine.
# A tile takes some ten seconds on two cores, unless that would make too many.
_ACTIVATIONS_PER_TILE = 2**36
_LONGEST_SMALL_SIDE = 512
_MOST_TILES = 64**2

_USE_FEATURES = "Use MyrtleRandomFeatures, whose cost grows only in proportion to"


@dataclass(frozen=True)
class Gram:
    settings: Settings
    backend: Backend
    device: torch.device
    folder: Path | None
    verbose: Verbose

    def require_room(self, image_shape: tuple[int, ...], side: int = 1) -> None:
        """Refuse images for which one pair, and the operands of a tile, do not fit."""
        channels, height, width = image_shape
        itemsize = np.dtype(self.settings.precision).itemsize
        # Each is held a few times over while it is converted and packed.
        image_values = 4 * height * width * (channels + 1 + 2 * sum(self.settings.depths))
        n_images = side * (count_views(self.settings.invariance) + 4)
        is_transposed_too = self.settings.invariance == "dihedral"
        workspace = max(
            self.backend.workspace_bytes(rows, columns, max(self.settings.depths), itemsize)
            for rows, columns in [(height, width), (width, height)][: 1 + is_transposed_too]
        )
        require_memory(
            workspace + n_images * image_values * itemsize,
            self.device,
            f"The exact kernel of images of {height}x{width} pixels",
            f"{_USE_FEATURES} the number of pixels, or smaller images.",
        )

    def compute(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """K(left, right) for images (n, c, h, w). Of K(X, X), one triangle is computed."""
        dtype = float_dtype(left)
        require_memory(
            len(left) * len(right) * dtype.itemsize,
            HOST,
            f"The kernel matrix of {len(left):,} by {len(right):,} images",
            f"{_USE_FEATURES} their number, or fewer images.",
        )
        symmetric = left.shape == right.shape and all(map(np.array_equal, left, right))
        n_own_runs, n_runs = self._count_runs(*left.shape[2:])
        side = self._tile_side(len(left) * len(right), n_runs, *left.shape[2:])
        self.require_room(left.shape[1:], min(side, max(len(left), len(right))))
        n_images = len(left) if symmetric else len(left) + len(right)
        n_pairs = math.comb(len(left), 2) if symmetric else len(left) * len(right)
        work = n_images * n_own_runs + n_pairs * n_runs

        gram = np.empty((len(left), len(right)), dtype)
        bar = progress(None, "Myrtle kernel", self.verbose, work)
        with bar, full_precision(self.device):
            left_blocks = self._cut(left, side, bar)
            right_blocks = left_blocks if symmetric else self._cut(right, side, bar)
            for (rows, x), (columns, y) in product(left_blocks, right_blocks):
                if symmetric and columns.start > rows.start:
                    continue
                tile, was_saved = self._tile(x, y, dtype)
                if was_saved:
                    # What took no time must not count in the estimate.
                    bar.total -= n_runs * (math.comb(len(tile), 2) if x is y else tile.size)
                gram[rows, columns] = tile
                if symmetric:
                    gram[columns, rows] = tile.T
        # In a pipeline's fit, this runs after the kernel's own.
        give_back_gpu_memory(self.device)
        return gram

    def _cut(self, images: np.ndarray, side: int, bar: Any) -> list[tuple[slice, Block]]:
        return [
            (rows, Block(images[rows], self.settings, self.backend, self.device, bar))
            for rows in spans(len(images), side)
        ]

    def _tile(self, left: Block, right: Block, dtype: np.dtype) -> tuple[np.ndarray, bool]:
        """A tile, and whether it was found in the checkpoint."""
        if self.folder is None:
            return _compute_tile(left, right), False
        names = left.fingerprint, right.fingerprint
        path = tile_path(self.folder, *self.settings, *names, left is right)
        if (tile := load_tile(path)) is not None:
            return tile, True
        tile = _compute_tile(left, right).astype(dtype)
        save_tile(path, tile)
        return tile, False

    def _count_runs(self, height: int, width: int) -> tuple[int, int]:
        """The runs through the stages that an image needs for its norms, and that a pair needs."""
        n_views = count_views(self.settings.invariance)
        per_pair = n_views * count_right_views(self.settings, height, width)
        return n_views * (len(self.settings.depths) - 1) + per_pair, per_pair

    def _tile_side(self, n_entries: int, n_runs: int, height: int, width: int) -> int:
        n_pairs = _ACTIVATIONS_PER_TILE // (
            n_runs * count_activations(self.settings.depths, height, width)
        )
        side = min(math.isqrt(n_pairs), _LONGEST_SMALL_SIDE)
        return max(side, math.ceil(math.sqrt(n_entries / _MOST_TILES)))


def _compute_tile(left: Block, right: Block) -> np.ndarray:
    wanted = np.ones((len(left.images), len(right.images)), bool)
    if left is right:
        wanted = np.tril(wanted, -1)
    tile = np.zeros(wanted.shape)
    if wanted.any():
        tile[wanted] = to_numpy(left.kernel(right, np.argwhere(wanted)))
    return tile + tile.T + np.diag(to_numpy(left.own_kernel())) if left is right else tile
