"""Pulling weights back from a model's outputs to its inputs, where the largest bounds its slope."""

import math
from collections import defaultdict
from collections.abc import Container, Hashable, Iterator

import torch

from ..operators import Chance
from ..recording import Node, Value, ancestors
from ._blocks import Block, blocks_ending_at
from ._linear_rules import LEAST_WEIGHT, Rule, Sum, Weighted, WeightedNorms
from ._nonlinear_rules import Extreme
from ._rules import rule_for

# Far above the rounding of the weights' own arithmetic in float64.
_ROUNDING_MARGIN = 1e-12


class _Pending(dict[Node, torch.Tensor]):
    """The weights on the memory of each node that has yet to pull them back."""

    def __init__(self, weighted: Weighted) -> None:
        self.extremes: dict[Hashable, list[torch.Tensor]] = {}
        self.add(weighted)

    def add(self, weighted: Weighted) -> None:
        for value, weights in weighted:
            if value.node not in self:
                self[value.node] = torch.zeros(value.node.size, dtype=torch.float64)
            value.layout.add_to(self[value.node], weights)

    def pull(self, node: Node, rule: Rule) -> None:
        memory = self.pop(node)
        memory.masked_fill_((memory > 0) & (memory < LEAST_WEIGHT), LEAST_WEIGHT)
        weights = node.layout.view(memory)
        if weights.any():
            self.add(
                rule.pull(self._unpaid(rule, weights) if isinstance(rule, Extreme) else weights)
            )
        if node.base and node.base.varies:
            weights.zero_()
            self.add([(node.base.whole, memory)])

    def _unpaid(self, rule: Extreme, weights: torch.Tensor) -> torch.Tensor:
        """What a maximum's weights add to those of the same values' minimum, or the reverse."""
        pair = self.extremes.setdefault(rule.candidates, [weights.new_zeros(weights.numel())] * 2)
        paid = torch.maximum(*pair)
        pair[rule.is_maximum] = pair[rule.is_maximum] + weights.flatten()
        return (torch.maximum(*pair) - paid).view(weights.shape)


class Propagation:
    """Bounds on how fast a graph's outputs, or anything behind them, change with its inputs."""

    def __init__(self, outputs: list[Value], device: torch.device, chance: Chance | None) -> None:
        self.device, self.chance = device, chance
        self.rules = {n: rule_for(n, device, chance) for n in ancestors(outputs) if n.operation}
        self.readers: dict[Node, set[Node | None]] = defaultdict(set)
        for node in self.rules:
            for parent in node.parents:
                self.readers[parent].add(node)
        for value in outputs:
            if value.dtype != value.node.dtype:
                raise ValueError("No Lipschitz bound for this model: it returns floats as bits.")
            self.readers[value.node].add(None)
        self.block_norms: dict[Node, WeightedNorms] = defaultdict(WeightedNorms)
        self.sums: dict[Node, float] = {}
        for node, rule in self.rules.items():
            if isinstance(rule, Sum) and len(rule.terms) > 1:
                terms = rule.term_weights(torch.ones((), dtype=torch.float64))
                bounds = [self._bound([term], self.sums) for term in terms]
                rule.share_by(bounds)
                if node.base is None:
                    self.sums[node] = sum(bounds)

    def bound(self, weighted: Weighted) -> float:
        """A Lipschitz constant of the values, each element scaled by the root of its weight."""
        bound = self._bound(weighted, {})
        # A round number comes from exact arithmetic, as in a chain of ReLUs.
        is_exact = math.isinf(bound) or (math.frexp(bound)[0] * 2**16).is_integer()
        return bound if is_exact else bound * (1 + _ROUNDING_MARGIN)

    def weights_at(self, weighted: Weighted, stops: Container[Node]) -> dict[Node, float]:
        """The largest weight on each of `stops` and the inputs, pulled back rule by rule."""
        pending, found = _Pending(weighted), {}
        while pending:
            node = max(pending, key=lambda node: node.order)
            if node.operation and node not in stops:
                pending.pull(node, self.rules[node])
            elif (weights := pending.pop(node)).any():
                found[node] = float(weights.max())
        return found

    def blocks_ending_at(self, node: Node) -> Iterator[Block]:
        return blocks_ending_at(node, self.rules, self.readers, self.device)

    def _bound(self, weighted: Weighted, known: dict[Node, float]) -> float:
        """Stops where all the weight lies on one node whose bound is `known`."""
        pending, squared = _Pending(weighted), 0.0
        while pending:
            node = max(pending, key=lambda node: node.order)
            largest = float(pending[node].max()) if node.size else 0.0
            if not math.isfinite(largest):
                return math.inf
            if largest == 0 or node.operation is None:
                squared = max(squared, largest)
                del pending[node]
            elif len(pending) == 1 and node in known:
                return math.sqrt(squared + largest * known[node] * known[node])
            elif blocks := [
                b for b in self.blocks_ending_at(node) if b.can_gain(bool(self.chance))
            ]:
                pending.add(self._through_block(blocks[-1], pending.pop(node)))
            else:
                pending.pull(node, self.rules[node])
        return math.sqrt(squared)

    def _through_block(self, block: Block, weights: torch.Tensor) -> Weighted:
        inner = _Pending([(block.exit.whole, weights), (block.entry.whole, weights.new_zeros(()))])
        for node in reversed(block.rules):
            if node in inner:
                inner.pull(node, block.rules[node])
        one_by_one = inner[block.entry]
        if 0 < (ceiling := float(one_by_one.max())) < math.inf:
            as_one = self.block_norms[block.exit](
                weights,
                lambda pattern: block.squared_norm(
                    pattern, ceiling / float(weights.max()), self.chance
                ),
            )
            if (as_one := as_one.clamp(min=LEAST_WEIGHT)) < ceiling:
                return [(block.entry.whole, as_one * (one_by_one > 0))]
        return [(block.entry.whole, one_by_one)]
