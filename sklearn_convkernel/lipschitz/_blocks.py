"""Runs of linear operations, whose norm as one map is less than the product of theirs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from .._runtime.precision import full_precision
from ..operators import ROUNDING_MARGIN, Chance, probable_norms
from ..recording import Node, Value, memory_of
from ._linear_rules import Kind, Layer, LinearRule, Rule

# A block's matrix is written out if its shorter side, and that times its memory, are this small.
_LONGEST_SIDE = 512
_MOST_VALUES = 2**23
# The rounding of that matrix, as a share of the product of the parts' norms.
_ROUNDING = 1e-13


@dataclass
class Block:
    """The linear map from the memory of `entry` to that of the last of `rules`, if any."""

    entry: Node
    rules: dict[Node, LinearRule]
    device: torch.device

    @property
    def exit(self) -> Node:
        return next(reversed(self.rules), self.entry)

    @property
    def n_values(self) -> int:
        return sum(node.size for node in (self.entry, *self.rules))

    @property
    def is_small(self) -> bool:
        side = min(self.entry.size, self.exit.size)
        return side <= _LONGEST_SIDE and side * self.n_values <= _MOST_VALUES

    def can_gain(self, has_chance: bool) -> bool:
        """Whether its norm is within reach, and may be less than its rules give one by one."""
        layers = [rule.product for rule in self.rules.values() if isinstance(rule, Layer)]
        padding = {operation for layer in layers for operation in layer.padding.operations}
        # A layer's rule leaves no weight on its padding, which is right only back at the image.
        if not padding <= {node.operation for node in self.rules}:
            return False
        kinds = [
            rule.kind
            for node, rule in self.rules.items()
            if node.operation not in padding and rule.kind is not Kind.UNIFORM_SCALING
        ]
        while kinds and kinds[-1] is Kind.CHANNEL_SCALING:
            kinds.pop()
        is_tight = {Kind.LAYER, Kind.MIXING}.isdisjoint(kinds) or (
            kinds == [Kind.LAYER] and not layers[0].operand.layout.may_overlap
        )
        return not is_tight and (has_chance or self.is_small)

    def __call__(self, memory: torch.Tensor) -> torch.Tensor:
        states = {self.entry: memory}

        def read(value: Value) -> torch.Tensor:
            return value.layout.view(states[value.node])

        for node, rule in self.rules.items():
            base = states[node.base] if node.base and node.base.varies else None
            states[node] = memory_of(node, rule.apply(read, self.device), base)
        return states[self.exit]

    def transposed(self) -> Callable[[torch.Tensor], torch.Tensor]:
        origin = self._zeros(self.entry.size).requires_grad_()
        with torch.enable_grad():
            image = self(origin)
        return lambda memory: torch.autograd.grad(image, origin, memory, retain_graph=True)[0]

    def rows(self, places: torch.Tensor) -> torch.Tensor:
        """The matrix's rows for some places of the exit's memory."""
        transposed = self.transposed()
        rows = self._zeros(len(places), self.entry.size)
        for row, place in enumerate(places.tolist()):
            rows[row] = transposed(self._unit(self.exit.size, place))
        return rows

    def squared_norm(
        self, weights: torch.Tensor, ceiling: float, chance: Chance | None
    ) -> torch.Tensor:
        """With `weights` on the exit. `ceiling` is a bound on the result, from the single rules."""
        weights = weights.to(self.device)
        with full_precision(self.device):
            if chance is None or self.is_small:
                norm = torch.linalg.matrix_norm(self._matrix() * weights.sqrt()[:, None], 2).cpu()
                return (norm * (1 + ROUNDING_MARGIN) + _ROUNDING * ceiling**0.5).square()
            transposed = self.transposed()

            def normal(vectors: torch.Tensor) -> torch.Tensor:
                return torch.stack([transposed(weights * self(v.clone())) for v in vectors[0]])[
                    None
                ]

            certificate = weights.new_full((1,), ceiling**0.5)
            return probable_norms(normal, self.entry.size, certificate, chance)[0].cpu().square()

    def _matrix(self) -> torch.Tensor:
        if self.exit.size <= self.entry.size:
            return self.rows(torch.arange(self.exit.size))
        return torch.stack(
            [self(self._unit(self.entry.size, n)) for n in range(self.entry.size)], 1
        )

    def _zeros(self, *shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=torch.float64, device=self.device)

    def _unit(self, size: int, place: int) -> torch.Tensor:
        vector = self._zeros(size)
        vector[place] = 1
        return vector


def blocks_ending_at(
    last: Node, rules: dict[Node, Rule], readers: dict[Node, set[Node | None]], device: torch.device
) -> Iterator[Block]:
    """From the shortest to the longest. Nothing outside a block reads what is inside it."""
    inside: dict[Node, LinearRule] = {}
    frontier = {last}
    while frontier:
        node = max(frontier, key=lambda node: node.order)
        rule = rules.get(node)
        if not isinstance(rule, LinearRule) or (inside and not readers[node] <= inside.keys()):
            return
        inside = {node: rule} | inside
        frontier = (frontier - {node}) | set(node.parents)
        if len(frontier) == 1:
            yield Block(next(iter(frontier)), inside, device)
