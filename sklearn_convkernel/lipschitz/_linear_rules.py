"""The rules of the operations that are linear, but for a constant.

Let d be the change in a tensor between two inputs of the model. A rule pulls weights w on the
elements of its result back to weights on its operands, such that

    sum(w * d(result) ** 2)  <=  the sum over the operands of sum(their weights * d(operand) ** 2).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np
import torch

from .._runtime.memory import HOST
from .._runtime.precision import full_precision
from ..layers import Product, per_weight
from ..operators import ROUNDING_MARGIN, Chance, upper_bounds
from ..recording import COPIES, Operation, Reader, Value, image_in, replay, without_constants

Weighted = list[tuple[Value, torch.Tensor]]

# A term that is nearly constant still needs a finite weight.
_LEAST_SHARE = 1e-12
_SAME_PATTERN = 1e-6
# A weight that underflowed to 0 would hide whatever comes before it.
LEAST_WEIGHT = 1e-150


def squares(factors: torch.Tensor) -> torch.Tensor:
    return torch.where(factors == 0, 0, factors.square().clamp(min=LEAST_WEIGHT))


class Kind(Enum):
    """What a linear operation does, which says where its rule can lose beside its neighbours'."""

    UNIFORM_SCALING = auto()
    CHANNEL_SCALING = auto()
    # Each element of the result is a multiple of one element.
    COPYING = auto()
    LAYER = auto()
    MIXING = auto()


class Rule:
    def pull(self, weights: torch.Tensor) -> Weighted:
        raise NotImplementedError


class LinearRule(Rule):
    kind = Kind.MIXING

    def apply(self, read: Reader, device: torch.device) -> torch.Tensor:
        """The linear part of the operation, in float64."""
        raise NotImplementedError


class WeightedNorms:
    """Squared norms under weights, computed once for all the multiples of a pattern of weights."""

    def __init__(self) -> None:
        self.known: list[tuple[torch.Tensor, torch.Tensor]] = []

    def __call__(
        self, weights: torch.Tensor, compute: Callable[[torch.Tensor], torch.Tensor]
    ) -> torch.Tensor:
        pattern = weights / weights.max()
        for other, squared_norms in self.known:
            if torch.allclose(pattern, other, rtol=_SAME_PATTERN, atol=0):
                return squared_norms * (weights / other)[other > 0].max()
        self.known.append((pattern, compute(pattern)))
        return self.known[-1][1] * weights.max()


@dataclass
class Sum(LinearRule):
    """By Cauchy and Schwarz, (sum of d) ** 2 <= sum of d ** 2 / share, for shares that sum to 1.

    Any shares give a true bound. Those in proportion to the terms' own bounds give their sum.
    """

    terms: Weighted
    shape: tuple[int, ...]
    shares: list[float] = field(default_factory=lambda: [1.0])

    def __post_init__(self) -> None:
        if len(self.terms) != 1:
            self.kind = Kind.MIXING if self.terms else Kind.COPYING
            return
        [(value, factor)] = self.terms
        factors = factor.expand(self.shape)
        varies_along = [axis for axis, n in enumerate(self.shape) if n > 1 and factors.stride(axis)]
        if value.shape != self.shape or value.layout.may_overlap or varies_along not in ([], [1]):
            self.kind = Kind.COPYING
        else:
            self.kind = Kind.CHANNEL_SCALING if varies_along else Kind.UNIFORM_SCALING

    def share_by(self, bounds: list[float]) -> None:
        largest = max(bounds)
        sizes = [max(b / largest, _LEAST_SHARE) if 0 < largest < math.inf else 1 for b in bounds]
        self.shares = [size / sum(sizes) for size in sizes]

    def term_weights(self, weights: torch.Tensor) -> Weighted:
        return [
            (value, (weights * squares(factor)).expand(self.shape).sum_to_size(value.shape))
            for value, factor in self.terms
        ]

    def pull(self, weights: torch.Tensor) -> Weighted:
        pairs = zip(self.term_weights(weights), self.shares, strict=True)
        return [(value, pulled / share) for (value, pulled), share in pairs]

    def apply(self, read: Reader, device: torch.device) -> torch.Tensor:
        zeros = torch.zeros(self.shape, dtype=torch.float64, device=device)
        return sum((read(value) * factor.to(device) for value, factor in self.terms), zeros)


@dataclass
class Average(LinearRule):
    """Schur's test for a matrix A of no negative entries: the weights become A^T (w * A 1)."""

    operation: Operation

    def __post_init__(self) -> None:
        self.kind = Kind.COPYING if self.operation.name in COPIES else Kind.MIXING

    def pull(self, weights: torch.Tensor) -> Weighted:
        ones = {
            value: torch.ones(value.shape, dtype=torch.float64, requires_grad=True)
            for value in self.operation.varying
        }
        with torch.enable_grad():
            row_sums = self.apply(ones.__getitem__, HOST)
        pulled = torch.autograd.grad(
            row_sums, list(ones.values()), weights * row_sums, materialize_grads=True
        )
        return list(zip(ones, pulled, strict=True))

    def apply(self, read: Reader, device: torch.device) -> torch.Tensor:
        return replay(self.operation, without_constants(self.operation, read, device))


@dataclass
class Centring(LinearRule):
    """`x - x.mean(axes)` is an orthogonal projection, of which a sum's rule would make 2."""

    difference: Sum
    axes: tuple[int, ...]

    def pull(self, weights: torch.Tensor) -> Weighted:
        return [(self.difference.terms[0][0], weights.amax(dim=self.axes, keepdim=True))]

    def apply(self, read: Reader, device: torch.device) -> torch.Tensor:
        return self.difference.apply(read, device)


@dataclass
class AnyOf(Rule):
    """An operation of one operand, which may run in any of several ways."""

    rules: list[Rule]

    def pull(self, weights: torch.Tensor) -> Weighted:
        operands, pulled = zip(*(rule.pull(weights)[0] for rule in self.rules), strict=True)
        return [(operands[0], torch.stack(pulled).amax(dim=0))]


def nearest_rule(operation: Operation) -> Rule:
    first, *others = (Nearest(operation, order) for order in _memory_formats(operation))
    agree = all(all(map(torch.equal, first.sources.values(), at.sources.values())) for at in others)
    return first if agree else AnyOf([first, *others])


class Nearest(LinearRule):
    """Which pixel is nearest depends on torch's kernel, and its backward pass may take another."""

    def __init__(self, operation: Operation, order: torch.memory_format) -> None:
        [self.images] = operation.varying
        self.sources = {}
        shape = self.images.shape
        for axis in range(2, len(shape)):
            places = torch.arange(shape[axis]).view(-1, *[1] * (len(shape) - axis - 1))
            dtype = torch.float64 if shape[axis] > 2**24 else self.images.dtype
            result = _as_it_runs(
                operation, places.to(torch.promote_types(dtype, torch.float32)), order
            )
            line = tuple(slice(None) if at == axis else 0 for at in range(len(shape)))
            self.sources[axis] = result[line].long()

    def pull(self, weights: torch.Tensor) -> Weighted:
        for axis, sources in self.sources.items():
            shape = [*weights.shape[:axis], self.images.shape[axis], *weights.shape[axis + 1 :]]
            weights = weights.new_zeros(shape).index_add_(axis, sources, weights)
        return [(self.images, weights)]

    def apply(self, read: Reader, device: torch.device) -> torch.Tensor:
        result = read(self.images)
        for axis, sources in self.sources.items():
            result = result.index_select(axis, sources.to(device))
        return result


def has_true_transpose(operation: Operation) -> bool:
    """Whether torch's backward pass, on which the rules rest, is that of the interpolation."""
    [images], generator = operation.varying, np.random.default_rng(0)
    probe = torch.from_numpy(generator.standard_normal(images.shape)).requires_grad_()
    with torch.enable_grad():
        replayed = replay(operation, lambda _: probe)
    other = torch.from_numpy(generator.standard_normal(replayed.shape))
    [back] = torch.autograd.grad(replayed, probe, other)
    results = [_as_it_runs(operation, probe.detach(), at) for at in _memory_formats(operation)]
    results.append(replayed.detach())
    expected = (probe.detach() * back).sum()
    return all(abs((r * other).sum() - expected) <= 1e-6 * r.norm() for r in results)


def _memory_formats(operation: Operation) -> list[torch.memory_format]:
    """Other inputs of the model may lie in memory in another order than the example does."""
    last = {4: [torch.channels_last], 5: [torch.channels_last_3d]}
    return [torch.contiguous_format, *last.get(len(operation.varying[0].shape), [])]


def _as_it_runs(
    operation: Operation, values: torch.Tensor, order: torch.memory_format
) -> torch.Tensor:
    """The result for other values, with the device and the order in memory that pick the kernel."""
    [images] = operation.varying
    device = images.node.device
    if device.type == "meta" or (values.dtype == torch.float64 and device.type != "cuda"):
        device = HOST
    probe = torch.empty(images.shape, dtype=values.dtype, device=device, memory_format=order).copy_(
        values
    )
    with full_precision(device):
        return replay(operation, lambda _: probe).cpu()


@dataclass
class Bicubic(LinearRule):
    """It has negative entries, but is the Kronecker product of a small matrix for each axis."""

    operation: Operation

    def pull(self, weights: torch.Tensor) -> Weighted:
        [images] = self.operation.varying
        gain = math.prod(self._axis_norm(axis, images.shape[2 + axis]) for axis in (0, 1))
        return [(images, weights.amax(dim=(2, 3), keepdim=True) * gain**2)]

    def apply(self, read: Reader, device: torch.device) -> torch.Tensor:
        return replay(self.operation, read)

    def _axis_norm(self, axis: int, side: int) -> float:
        [images], sides = self.operation.varying, list(self.operation.arguments["output_size"])
        # torch takes other paths for a result one pixel wide, and for one of the input's size.
        sides[1 - axis] = 2 if sides[1 - axis] == images.shape[3 - axis] else 3
        basis = torch.stack([torch.eye(side, dtype=torch.float64)[:, None]] * 2, dim=3 - axis)
        arguments = self.operation.arguments | {"self": basis, "output_size": sides}
        results = getattr(torch.ops.aten, self.operation.name)(**arguments)
        matrix = results.select(3 - axis, 0).flatten(1)
        return float(torch.linalg.matrix_norm(matrix, 2)) * (1 + ROUNDING_MARGIN)


class Layer(LinearRule):
    """The weights of the output channels are folded into the filter, as a batch norm would be."""

    kind = Kind.LAYER

    def __init__(self, product: Product, device: torch.device, chance: Chance | None) -> None:
        self.product, self.device, self.chance = product, device, chance
        self.norms = WeightedNorms()

    def pull(self, weights: torch.Tensor) -> Weighted:
        product, groups = self.product, self.product.geometry.groups
        kept = [] if product.channel_axis is None else [product.channel_axis % weights.ndim]
        kept = [0, *kept] if product.is_linear and groups > 1 else kept
        by_channel = weights.movedim(kept, list(range(len(kept))))
        by_channel = by_channel.reshape(math.prod(by_channel.shape[: len(kept)]), -1).amax(dim=1)
        return self.on_inputs(self.norms(by_channel, self._squared_norms) * product.scale**2)

    def on_inputs(self, by_group: torch.Tensor) -> Weighted:
        """One weight for all the inputs, or one for those of each group."""
        product, shape = self.product, self.product.operand.shape
        if product.is_linear:
            return [(product.operand, by_group.view(-1, *[1] * (len(shape) - 1)))]
        # The geometry counts the padding, so only the image inside it has weight.
        pulled = by_group.new_zeros(shape)
        by_input = by_group.repeat_interleave(shape[1] // len(by_group)).view(
            -1, *[1] * (len(shape) - 2)
        )
        image_in(pulled, product.padding.borders).copy_(by_input)
        return [(product.operand, pulled)]

    def apply(self, read: Reader, device: torch.device) -> torch.Tensor:
        operation, weight = self.product.operation, self.product.weight
        matrix = weight.constant.to(device, torch.float64, copy=True)
        others = without_constants(operation, read, device)
        return replay(operation, lambda value: matrix if value is weight else others(value))

    def _squared_norms(self, pattern: torch.Tensor) -> torch.Tensor:
        product = self.product
        gains = per_weight(
            pattern.sqrt(), product.filter, product.geometry.groups, product.transposed
        )
        folded = product.filter.to(self.device, torch.float64) * gains.to(self.device)
        return squares(upper_bounds(folded, product.geometry, self.chance).cpu())
