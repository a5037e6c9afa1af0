"""Small operations on stacks of filter banks, and on their Gram matrices."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch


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
    return torch.linalg.cholesky_ex(shifted).info > 0


def slack(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps ** (2 / 3)


def excess_projectors(
    grams: torch.Tensor, limits: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """For each Gram matrix F^H F, the H with F H = F - clip(F), and its singular values."""
    eigenvalues, vectors = torch.linalg.eigh(grams)
    values = eigenvalues.clamp(min=0).sqrt()
    excess = (values - limits[:, None]).clamp(min=0)
    over = slice(-max(1, int((excess > 0).sum(dim=1).max())), None)
    shares = torch.where(excess > 0, excess / values, 0)
    weighted = vectors[..., over] * shares[:, None, over]
    return weighted @ vectors[..., over].mH, excess


def gain_at_top(matrices: torch.Tensor) -> torch.Tensor:
    """The norms of tall matrices, in a form whose gradient is finite at repeated values too."""
    fixed = matrices.detach()
    top = torch.linalg.eigh(fixed.mH @ fixed).eigenvectors[..., -1:]
    return torch.linalg.vector_norm(matrices @ top, dim=(1, 2))
