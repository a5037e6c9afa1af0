"""The largest singular values of a convolution, from products with it and its transpose."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch.nn import functional

from .._runtime.memory import require_memory, spans
from .._runtime.progress import Verbose, progress
from ._convolution import Convolution
from ._geometry import Geometry
from ._tensors import svdvals, tile_values

# The top of a spectrum is crowded, so values converge long before vectors do. The iteration ends
# once a run of half as many steps again has raised no squared value by more than this share.
_TOLERANCE = 4e-6
_FEWEST_STEPS = 12
# Search directions this close to dependent would magnify the rounding of float32 convolutions.
_SMALLEST_KEPT_DIRECTION = 1e-5


def block_size(n_values: int) -> int:
    """Spare vectors keep the last wanted value from being held up by the next one."""
    return 1 if n_values == 1 else n_values + 2 + n_values // 4


def largest_values(
    banks: torch.Tensor, geometry: Geometry, n_values: int, verbose: Verbose
) -> torch.Tensor:
    """Lower bounds on each normalised float64 bank's largest values, and very close to them."""
    return torch.cat(
        [
            svdvals(images)[:, :n_values]
            for _, images in dominant_subspaces(banks, geometry, n_values, verbose)
        ]
    )


def dominant_subspaces(
    banks: torch.Tensor, geometry: Geometry, n_values: int, verbose: Verbose
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """For runs of banks, orthonormal inputs and their outputs, each (banks, pixels, vectors)."""
    block = block_size(n_values)
    rows, columns = geometry.matrix_shape(banks)
    values_per_bank = block * (rows + 2 * math.prod(a.span for a in geometry.axes) + columns)
    require_memory(
        16 * 8 * values_per_bank,
        banks.device,
        f"Finding the {n_values:,} largest singular values of a {rows:,} by {columns:,} operator",
        "Lower n_values or input_size. spectral_norm_bound works at any size.",
    )
    # One start for all banks, so that a result depends on neither its company nor the device.
    start = torch.from_numpy(np.random.RandomState(0).standard_normal((block, columns)))
    start = start.to(banks.device)
    tiles = spans(len(banks), tile_values(banks.device) // values_per_bank)
    for tile in progress(tiles, "Largest singular values", verbose):
        vectors = _dominant_subspace(banks[tile], geometry, start, n_values)
        basis = torch.linalg.qr(vectors.mT).Q.mT
        images = _convolve(banks[tile], geometry, basis).unflatten(1, (len(basis), -1))
        yield basis.mT, images.flatten(2).permute(1, 2, 0)


def _dominant_subspace(
    banks: torch.Tensor, geometry: Geometry, start: torch.Tensor, n_values: int
) -> torch.Tensor:
    """Knyazev's LOBPCG on T^T T. Unlike Lanczos's method, it finds repeated values."""
    block = len(start)
    found = start.new_empty(len(banks), *start.shape)
    active = torch.arange(len(banks), device=banks.device)
    banks = banks.float()
    # The vectors, their last steps and their residuals; and T^T T times each.
    basis = start.new_zeros(len(banks), 3 * block, start.shape[1])
    basis[:, :block] = start
    previous, n_steps = start.new_full((len(banks), n_values), -1), 0
    while len(active):
        products = normal_product(banks, geometry, basis)
        run = max(_FEWEST_STEPS, n_steps // 2)
        for _ in range(run):
            values, mix = _rayleigh_ritz(basis, products, block)
            mix = torch.cat([mix, mix], dim=1)
            mix[:, block:, :block] = 0
            basis[:, : 2 * block], products[:, : 2 * block] = mix @ basis, mix @ products
            residuals = products[:, :block] - values[..., None] * basis[:, :block]
            basis[:, 2 * block :] = residuals = functional.normalize(residuals, dim=2)
            products[:, 2 * block :] = normal_product(banks, geometry, residuals)
        found[active], values, n_steps = basis[:, :block], values[:, :n_values], n_steps + run
        rising = (values - previous > _TOLERANCE * values[:, :1].abs()).any(dim=1)
        active, banks, basis, previous = (t[rising] for t in (active, banks, basis, values))
    return found


def _rayleigh_ritz(
    basis: torch.Tensor, products: torch.Tensor, block: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The largest Ritz values, and the combinations of the basis that are their vectors."""
    # The matrices are tiny, and each eigh would wait for a GPU: one copy to the host serves both.
    overlaps, coupled = torch.stack([basis @ basis.mT, basis @ products.mT]).cpu()
    lengths = overlaps.diagonal(dim1=1, dim2=2).sqrt()
    unit = torch.where(lengths > 0, 1 / lengths, 0)[..., None]
    sizes, directions = torch.linalg.eigh(unit * overlaps * unit.mT)
    kept = sizes > _SMALLEST_KEPT_DIRECTION
    whiten = unit * directions * torch.where(kept, sizes.rsqrt(), 0)[:, None]
    # Dropped directions get the value -1, below any that T^T T has.
    projected = whiten.mT @ coupled @ whiten - torch.diag_embed((~kept).to(sizes))
    values, vectors = torch.linalg.eigh((projected + projected.mT) / 2)
    mix = (whiten @ vectors.flip(2)[..., :block]).mT
    return values.flip(1)[:, :block].to(basis.device), mix.to(basis.device)


def normal_product(banks: torch.Tensor, geometry: Geometry, vectors: torch.Tensor) -> torch.Tensor:
    """T^T T times vectors of shape (banks, block, pixels), in the precision of the banks."""
    convolution, weight = Convolution(geometry, len(banks)), _as_weight(banks, geometry)
    images = convolution.transposed(weight, _convolve(banks, geometry, vectors.to(banks.dtype)))
    return images.reshape(vectors.shape[1], len(banks), -1).transpose(0, 1).to(vectors.dtype)


def _convolve(banks: torch.Tensor, geometry: Geometry, vectors: torch.Tensor) -> torch.Tensor:
    """The banks as the groups of one layer: (block, banks * c_out, ...)."""
    sides = (axis.inputs for axis in geometry.axes)
    images = vectors.transpose(0, 1).reshape(vectors.shape[1], -1, *sides)
    return Convolution(geometry, len(banks))(_as_weight(banks, geometry), images)


def _as_weight(banks: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    return banks.flatten(0, 1).unflatten(2, [axis.taps for axis in geometry.axes])
