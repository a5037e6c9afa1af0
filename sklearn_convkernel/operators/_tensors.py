"""Small operations on stacks of filter banks, and on their Gram matrices."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from .._runtime.memory import HOST, TILE_VALUES

# cuSOLVER's batched eigh takes half a megabyte of workspace for each matrix, however small.
_MOST_BATCHED_EIGH = 2048


class Piece(NamedTuple):
    """Tall matrices (banks, k, rows, columns) that an operator holds `counts` times each.

    `adjoint` is that of the linear map from the banks to the matrices.
    """

    matrices: torch.Tensor
    counts: torch.Tensor
    adjoint: Callable[[torch.Tensor], torch.Tensor]


def constant(values: np.ndarray, like: torch.Tensor) -> torch.Tensor:
    return torch.as_tensor(np.ascontiguousarray(values), dtype=like.dtype, device=like.device)


def index(values: np.ndarray, like: torch.Tensor) -> torch.Tensor:
    return torch.as_tensor(np.ascontiguousarray(values), dtype=torch.long, device=like.device)


def tile_values(device: torch.device) -> int:
    """Values in a piece of work. On a GPU each piece costs launches, and perhaps a wait."""
    return TILE_VALUES if device.type == "cpu" else 8 * TILE_VALUES


def where_float64_runs(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, moved to the host from a device such as Apple's, which has no float64."""
    return tensor if tensor.device.type in ("cpu", "cuda") else tensor.to(HOST)


def eigh(matrices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    values, vectors = zip(*map(torch.linalg.eigh, _batches(matrices)), strict=True)
    return _joined(values, matrices.shape[:-1]), _joined(vectors, matrices.shape)


def eigvalsh(matrices: torch.Tensor) -> torch.Tensor:
    return _joined(list(map(torch.linalg.eigvalsh, _batches(matrices))), matrices.shape[:-1])


def svdvals(matrices: torch.Tensor) -> torch.Tensor:
    """On the host, since CUDA decomposes all but the smallest matrices one by one, and waits."""
    return torch.linalg.svdvals(matrices.to(HOST)).to(matrices.device)


def _batches(matrices: torch.Tensor) -> Sequence[torch.Tensor]:
    if matrices.device.type == "cpu":
        return [matrices]
    return matrices.flatten(end_dim=-3).split(_MOST_BATCHED_EIGH)


def _joined(parts: Sequence[torch.Tensor], shape: torch.Size) -> torch.Tensor:
    return (parts[0] if len(parts) == 1 else torch.cat(list(parts))).reshape(shape)


def per_bank(values: torch.Tensor) -> torch.Tensor:
    """Shape a value per bank for broadcasting against the banks."""
    return values[:, None, None, None]


def inner(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return (left * right).sum(dim=(1, 2, 3), dtype=torch.float64)


def length(banks: torch.Tensor) -> torch.Tensor:
    return inner(banks, banks).sqrt()


def normalize(banks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Banks with entries of at most 1, whose squares cannot overflow, and their former scales."""
    scales = banks.detach().abs().amax(dim=(1, 2, 3))
    scales = torch.where(scales > 0, scales, 1)
    return banks / per_bank(scales), scales


def exceeds(grams: torch.Tensor, levels: torch.Tensor) -> torch.Tensor:
    """Whether each Hermitian matrix has an eigenvalue above its level.

    A Cholesky factorisation settles that in a tenth of the time of finding the eigenvalues.
    """
    shifted = grams.neg()
    # The slack lets pass a matrix whose eigenvalues equal the level.
    shifted.diagonal(dim1=1, dim2=2).add_(levels[:, None] * (1 + slack(levels.dtype)))
    return torch.linalg.cholesky_ex(shifted, upper=True).info > 0


def slack(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps ** (2 / 3)


def excess_projectors(
    grams: torch.Tensor, limits: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """For each Gram matrix F^H F, the H with F H = F - clip(F), and its singular values."""
    eigenvalues, vectors = eigh(grams)
    values = eigenvalues.clamp(min=0).sqrt()
    excess = (values - limits[:, None]).clamp(min=0)
    over = slice(-max(1, int((excess > 0).sum(dim=1).max())), None)
    shares = torch.where(excess > 0, excess / values, 0)
    weighted = vectors[..., over] * shares[:, None, over]
    return weighted @ vectors[..., over].mH, excess


def gain_at_top(matrices: torch.Tensor) -> torch.Tensor:
    """The norms of tall matrices, with derivatives that are finite at repeated values too.

    The top vector follows the matrices to first order, which makes its gain right to third order.
    """
    fixed = matrices.detach()
    values, vectors = eigh(fixed.mH @ fixed)
    top = vectors[..., -1:]
    if matrices.requires_grad:
        gaps = (values[:, -1:] - values)[..., None]
        is_apart = gaps > slack(values.dtype) * values[:, -1:, None]
        pushed = vectors.mH @ (matrices.mH @ (matrices @ top))
        top = top + vectors @ ((pushed - pushed.detach()) * torch.where(is_apart, 1 / gaps, 0))
        top = top / torch.linalg.vector_norm(top, dim=1, keepdim=True)
    return torch.linalg.vector_norm(matrices @ top, dim=(1, 2))
