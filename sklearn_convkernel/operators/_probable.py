"""A tight upper bound on the norm of any linear map, which holds with a stated probability.

Let Lanczos's method run k steps on A^T A from a Gaussian vector z, and give the tridiagonal T. If
an eigenvalue of A^T A is at a level L above all those of T, then its eigenvector holds at most

    beta_1 ... beta_k / det(L - T)  +  rounding / (L - the largest of T)

of z / |z|. That falls as L rises, and z has less than p of any one direction with a probability
under p. See van Dorsselaer, Hochstenbach and van der Vorst, "Computing Probabilistic Bounds for
Extreme Eigenvalues of Symmetric Matrices with the Lanczos Method".
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from .._runtime.memory import TILE_VALUES, require_memory, spans
from .._sklearn.parameters import check_number, draw_seed
from ._borders import border_depth, bound_by_borders
from ._certificate import ROUNDING_MARGIN, Majorant
from ._geometry import Geometry
from ._matrix_free import normal_product
from ._tensors import constant, normalize

# The bound is the largest Ritz value's root, raised by this share.
TOLERANCE = 5e-3
# A capped layer is left this far under its cap, so that another draw finds it so too.
HEADROOM = 1e-3
# Smaller probabilities take several starts, since rounding could hide so small a part of z.
_LEAST_PER_START = 1e-4
# The error of one float64 product with A^T A, as a share of the squared certificate.
_ROUNDING = 1e-14
_STEPS_BETWEEN_CHECKS = 6
# From here on the tolerance grows at each check, which ends the work at the certificate at worst.
_PATIENT_STEPS = 180


class Chance:
    """A probability of failure, shared out among any number of bounds."""

    def __init__(self, failure_probability: float, random_state: Any) -> None:
        check_number("failure_probability", failure_probability, maximum=0.5)
        self.failure_probability = float(failure_probability)
        self.generator = np.random.default_rng(draw_seed(random_state))
        self.n_shares = 0

    @classmethod
    def of(cls, failure_probability: float | None, random_state: Any) -> "Chance | None":
        return None if failure_probability is None else cls(failure_probability, random_state)

    def log_share(self) -> float:
        """The logarithm of the next share. Those of 1 / (n (n + 1)) add up to 1."""
        self.n_shares += 1
        return math.log(self.failure_probability) - math.log(self.n_shares * (self.n_shares + 1))


def probable_norms(
    normal: Callable[[torch.Tensor], torch.Tensor],
    n_inputs: int,
    certificates: torch.Tensor,
    chance: Chance,
) -> torch.Tensor:
    """Bound several maps, given their A^T A on float64 vectors of shape (maps, starts, inputs)."""
    n_maps = len(certificates)
    log_share = chance.log_share() - math.log(n_maps)
    n_starts = math.ceil(log_share / math.log(_LEAST_PER_START))
    require_memory(
        12 * 8 * n_maps * n_starts * n_inputs,
        certificates.device,
        f"A probabilistic bound on {n_inputs:,} inputs",
        "Use an example of one small image, or leave failure_probability out.",
    )
    starts = chance.generator.standard_normal((n_maps, n_starts, n_inputs))
    lengths = np.linalg.norm(starts, axis=2)
    least_parts = torch.from_numpy(math.exp(log_share / n_starts) / lengths)
    vectors = constant(starts / lengths[..., None], certificates)
    previous, beta = torch.zeros_like(vectors), vectors.new_zeros(n_maps, n_starts, 1)
    ceilings, alphas, betas = certificates.cpu().square(), [], []
    levels, is_open, tolerance = ceilings.clone(), ceilings > 0, TOLERANCE
    while is_open.any():
        for _ in range(_STEPS_BETWEEN_CHECKS):
            residuals = normal(vectors) - beta * previous
            alpha = (residuals * vectors).sum(dim=2, keepdim=True)
            residuals -= alpha * vectors
            beta = torch.linalg.vector_norm(residuals, dim=2, keepdim=True)
            previous, vectors = vectors, residuals / torch.where(beta > 0, beta, 1)
            alphas.append(alpha)
            betas.append(beta)
        diagonals, below = torch.cat(alphas, dim=2).cpu(), torch.cat(betas, dim=2).cpu()
        ritz = torch.linalg.eigvalsh(diagonals.diag_embed() + below[..., :-1].diag_embed(-1))
        tolerance *= 2 if len(alphas) > _PATIENT_STEPS else 1
        tried = ritz.amax(dim=(1, 2)).maximum(_ROUNDING * ceilings) * (1 + tolerance) ** 2
        gaps = tried[:, None, None] - ritz
        rounding = _ROUNDING * math.sqrt(len(alphas)) * ceilings[:, None]
        parts = (below.log() - gaps.log()).sum(dim=2).exp() + rounding / gaps[..., -1]
        is_shown = is_open & (parts <= least_parts).all(dim=1) & (tried < ceilings)
        levels = torch.where(is_shown, tried, levels)
        is_open &= ~is_shown & (tried < ceilings)
    return torch.where((levels < ceilings).to(beta.device), levels.sqrt().to(beta), certificates)


def tighten(
    certificates: torch.Tensor,
    banks: torch.Tensor,
    geometry: Geometry,
    majorant: Majorant,
    chance: Chance | None,
    headroom: float = 0.0,
) -> torch.Tensor:
    """Lower each float64 bank's certificate by its borders or, given a chance, by that."""
    if majorant.is_exact or not geometry.has_size:
        return certificates
    if chance is None:
        depth = border_depth(banks, geometry, majorant)
        return bound_by_borders(certificates, banks, geometry, depth) if depth else certificates
    banks, scales = normalize(banks)
    rows, columns = geometry.matrix_shape(banks)
    bounds = [
        probable_norms(
            partial(normal_product, banks[tile], geometry),
            columns,
            (certificates / scales)[tile],
            chance,
        )
        for tile in spans(len(banks), TILE_VALUES // max(rows + columns, _PATIENT_STEPS**2))
    ]
    return certificates.minimum(torch.cat(bounds) * scales * (1 + headroom + ROUNDING_MARGIN))
