"""Following the norm of a layer while it trains, by Lanczos steps from the last pass's vectors.

Training flattens the top of the spectrum, and raises whatever an estimate does not see. So each
frequency has vectors of its own, and the steps go on until none of them could be the top.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..operators import Circulant, Convolution, Geometry
from ._opaque import Opaque

Normal = Callable[[torch.Tensor], torch.Tensor]

# The Ritz values are looked at after so many steps.
_CHECKS = 3, 8, 12, 17, 24
# A new top can hide among the others for several steps. So the first check has this tolerance, and
# is only for layers whose products take this many multiplications.
_EARLY_TOLERANCE, _COSTLY = 0.005, 2**22
# The next pass starts from the top Ritz vectors in these shares, and from some fixed noise.
_KEPT, _NOISE = (0.6, 0.8, 1.0), 0.6
# A residual that is so much shorter than its product is rounding.
_BREAKDOWN = 1e-4
_POINTS_PER_SHIFT = 6


class Estimate(Opaque):
    """From below. `vectors` has one in the layer's outputs for each of its independent parts."""

    vectors: torch.Tensor
    # What the residuals may leave open, as a share of the squared norm.
    tolerance: float

    def __init__(self, filter_: torch.Tensor, shape: tuple[int, int], witness_length: int) -> None:
        super().__init__()
        # Its own generator leaves torch's alone, and gives all processes of a job the same start.
        noise = torch.from_numpy(np.random.default_rng(0).standard_normal(shape))
        self.noise, self.witness_length = _unit(noise).to(filter_), witness_length
        self.register_buffer("vectors", self.noise.clone())

    def forward(self, filter_: torch.Tensor, n_runs: int) -> torch.Tensor:
        """The norm, which gradients flow through. With `n_runs` of 0, `vectors` are kept."""
        return self.gain(filter_, self.opaque([filter_], n_runs, self.witness_length))

    def compute(self, inputs: list[torch.Tensor], setting: int) -> torch.Tensor:
        normal, noise = self.normal(*inputs), self.noise.to(inputs[0])
        vectors, is_costly = self.vectors.to(noise), noise.numel() * inputs[0][0].numel() > _COSTLY
        tolerances = dict.fromkeys(_CHECKS[1:], self.tolerance)
        tolerances |= {_CHECKS[0]: _EARLY_TOLERANCE} if is_costly else {}
        for _ in range(max(1, setting)):
            values, tops, vectors = _lanczos(normal, vectors + _NOISE * noise, tolerances)
        if setting:
            self.vectors.copy_(vectors)
        return self.witness(tops, int(values.argmax()))

    def normal(self, filter_: torch.Tensor) -> Normal:
        """The product with A A^T."""
        raise NotImplementedError

    def witness(self, tops: torch.Tensor, best: int) -> torch.Tensor:
        """All that `gain` needs of the best part, as one vector."""
        raise NotImplementedError

    def gain(self, filter_: torch.Tensor, witness: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        # They only save steps, so those of another size or release can be passed over.
        if getattr(state.get(f"{prefix}vectors"), "shape", None) != self.vectors.shape:
            state[f"{prefix}vectors"] = self.vectors
        super()._load_from_state_dict(state, prefix, *rest)


class ByFrequency(Estimate):
    """Of the circulant that certifies a layer. A complex vector is its two real halves."""

    tolerance = 0.03

    def __init__(self, filter_: torch.Tensor, geometry: Geometry, circulant: Circulant) -> None:
        waves = circulant.thinned(_POINTS_PER_SHIFT).tap_waves() * geometry.live_taps()[:, None]
        halves = np.stack([np.dstack([at.real, at.imag]) for at in (waves, 1j * waves)], axis=1)
        n_rows = 2 * len(filter_) // geometry.groups
        super().__init__(
            filter_, (geometry.groups * len(waves), n_rows), 2 * len(filter_) + halves[0].size
        )
        self.groups, self.waves = geometry.groups, torch.from_numpy(halves).to(filter_)

    def normal(self, filter_: torch.Tensor) -> Normal:
        by_half = self.waves.to(filter_).flatten(1, 2)
        mixing, n_taps = by_half @ by_half.mT, self.waves.shape[2]
        # With the channels innermost, mixing the taps is one product for each frequency.
        banks = self._banks(filter_).unflatten(2, (-1, n_taps)).mT.flatten(2)

        def product(vectors: torch.Tensor) -> torch.Tensor:
            by_tap = vectors.view(self.groups, -1, banks.shape[1]) @ banks
            mixed = mixing @ by_tap.view(self.groups, len(mixing), 2 * n_taps, -1)
            return (mixed.view(self.groups, -1, banks.shape[2]) @ banks.mT).view_as(vectors)

        return product

    def witness(self, tops: torch.Tensor, best: int) -> torch.Tensor:
        group, frequency = divmod(best, len(self.waves))
        (vectors := tops.new_zeros(self.groups, tops.shape[1]))[group] = tops[best]
        return torch.cat([vectors.flatten(), self.waves[frequency].to(tops).flatten()])

    def gain(self, filter_: torch.Tensor, witness: torch.Tensor) -> torch.Tensor:
        vectors, waves = witness[: 2 * len(filter_)], witness[2 * len(filter_) :]
        banks, waves = self._banks(filter_), waves.view(self.waves.shape[1:])
        by_tap = (vectors.view(self.groups, 2, -1) @ banks).unflatten(2, (-1, waves.shape[1]))
        return torch.linalg.vector_norm((by_tap @ waves).sum(dim=1))

    def _banks(self, filter_: torch.Tensor) -> torch.Tensor:
        return filter_.reshape(self.groups, len(filter_) // self.groups, -1)


class ByImage(Estimate):
    """Of the layer as it really runs, with its borders. All its frequencies crowd one vector."""

    tolerance = 0.005

    def __init__(self, filter_: torch.Tensor, geometry: Geometry) -> None:
        shape = 1, len(filter_), *(axis.outputs for axis in geometry.axes)
        length = int(np.prod(shape))
        super().__init__(filter_, (geometry.groups, length // geometry.groups), length)
        self.shape, self.convolution = shape, Convolution(geometry, geometry.groups)

    def normal(self, filter_: torch.Tensor) -> Normal:
        def product(vectors: torch.Tensor) -> torch.Tensor:
            images = self.convolution.transposed(filter_, vectors.view(self.shape))
            return self.convolution(filter_, images).reshape(vectors.shape)

        return product

    def witness(self, tops: torch.Tensor, best: int) -> torch.Tensor:
        (vectors := torch.zeros_like(tops))[best] = tops[best]
        return vectors.flatten()

    def gain(self, filter_: torch.Tensor, witness: torch.Tensor) -> torch.Tensor:
        images = self.convolution.transposed(filter_, witness.view(self.shape))
        return torch.linalg.vector_norm(images)


def _lanczos(
    normal: Normal, start: torch.Tensor, tolerances: dict[int, float]
) -> tuple[torch.Tensor, ...]:
    """For each row: the top Ritz value, its vector, and a start for the next pass."""
    basis, diagonal, beside = [_unit(start)], [], list[torch.Tensor]()
    for n_steps in range(1, max(tolerances) + 1):
        product = normal(basis[-1])
        diagonal.append(torch.linalg.vecdot(product, basis[-1])[:, None])
        product.addcmul_(diagonal[-1], basis[-1], value=-1)
        if beside:
            product.addcmul_(beside[-1], basis[-2], value=-1)
        lengths = torch.linalg.vector_norm(product, dim=1, keepdim=True)
        if n_steps in tolerances:
            matrices = torch.cat(diagonal, 1).diag_embed() + torch.cat(beside, 1).diag_embed(-1)
            # These are too small for a GPU. What has diverged shows in the norm itself.
            values, mixes = torch.linalg.eigh(matrices.cpu().nan_to_num_(0, 0, 0))
            tops, reaches = values[:, -1], lengths[:, 0].cpu() * mixes[:, -1, -1].abs()
            if (tops + reaches).max() <= (1 + tolerances[n_steps]) * tops.max():
                break
        beside.append(lengths)
        basis.append(product.div_(lengths.where(lengths > _BREAKDOWN * diagonal[0], torch.inf)))
    # With the start's signs, the vectors do not depend on those that `eigh` happens to take.
    mixes = mixes[:, :, -len(_KEPT) :] * mixes[:, :1, -len(_KEPT) :].sign()
    shares = torch.stack([mixes[:, :, -1], mixes @ mixes.new_tensor(_KEPT)], dim=1)
    vectors = _unit(shares.to(start.device) @ torch.stack(basis[:n_steps], dim=1))
    return tops, *vectors.unbind(dim=1)


def _unit(vectors: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.normalize(vectors, dim=-1)
