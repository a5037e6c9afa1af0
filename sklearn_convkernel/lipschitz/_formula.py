"""A model's bound as a differentiable function of its layers' gains.

The rules of the certificate give the constants of all that lies between those layers.
"""

import math
from collections.abc import Iterator
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import nn

from .._runtime.memory import HOST
from ..recording import BATCH_NORMS, Graph, Node, Value
from ._linear_rules import Layer, Sum, Weighted
from ._parametrization import SpectralNorm
from ._propagation import Propagation

# The Euclidean norm of earlier steps, each times a constant: their numbers, and those logarithms.
Mix = list[tuple[int, float]]

_LEAST_SLOPE = 1e-12
_NORMALISATIONS = {"native_layer_norm", "native_group_norm", *BATCH_NORMS}


class Slope(NamedTuple):
    """The model's attribute `name`: a scaling, or a parameter that is a slope.

    A normalisation divides that by the root of `eps` plus any buffer named `variances`.
    """

    name: str
    least: float = _LEAST_SLOPE
    eps: float = 1.0
    variances: str | None = None

    def log(self, model: nn.Module) -> torch.Tensor:
        if isinstance(owner := attrgetter(self.name)(model), SpectralNorm):
            return owner.log_gain()
        variances = model.get_buffer(self.variances).float() if self.variances else 0
        slopes = owner.float() / (variances + self.eps) ** 0.5
        return slopes.abs().amax().clamp(min=self.least).log()


class Step(NamedTuple):
    """The sum of some mixes, times any slope. With none, it is an input."""

    terms: list[Mix]
    slope: Slope | None = None


class Formula:
    @torch.no_grad()
    def __init__(self, model: nn.Module, graph: Graph) -> None:
        outputs = [value for value in graph.outputs if value.varies]
        reader = _Reader(model, graph, Propagation(outputs, HOST, None))
        output = reader.mix([(value, torch.ones((), dtype=torch.float64)) for value in outputs])
        self.steps = [*reader.steps, Step([output])]

    def log_bound(self, model: nn.Module, device: torch.device) -> torch.Tensor:
        """In logarithms, since a trained model's bound can pass the range of float32."""
        logs, zero = list[torch.Tensor](), torch.zeros((), device=device)
        for terms, slope in self.steps:
            roots = [
                _log_norm([logs[at] + constant for at, constant in mix], 2) for mix in terms if mix
            ]
            log = _log_norm(roots, 1) if roots else zero + math.log(_LEAST_SLOPE) * bool(terms)
            logs.append(log + slope.log(model).to(device) if slope else log)
        return logs[-1]


def _log_norm(logs: list[torch.Tensor], power: int) -> torch.Tensor:
    return (power * torch.stack(logs)).logsumexp(dim=0) / power if logs[1:] else logs[0]


class _Reader:
    def __init__(self, model: nn.Module, graph: Graph, propagation: Propagation) -> None:
        self.stored, self.propagation = graph.stored, propagation
        self.names = {id(at): name for name, at in model.named_parameters() if at.requires_grad}
        self.buffers = {id(at): name for name, at in model.named_buffers()}
        self.scalings = {
            id(at.gain): name for name, at in model.named_modules() if isinstance(at, SpectralNorm)
        }
        self.steps, self.numbers = [Step([])], dict[Node, int]()
        for node in propagation.rules:
            if node.base is None and (step := self._step(node)):
                self.numbers[node] = len(self.steps)
                self.steps.append(step)

    def mix(self, weighted: Weighted) -> Mix:
        found = self.propagation.weights_at(weighted, self.numbers.keys())
        return [(self.numbers.get(node, 0), math.log(weight) / 2) for node, weight in found.items()]

    def _step(self, node: Node) -> Step | None:
        rule, operation = self.propagation.rules[node], node.operation
        assert operation
        one, arguments = torch.ones((), dtype=torch.float64), operation.arguments
        if isinstance(rule, Sum) and rule.terms[1:]:
            return Step([self.mix([term]) for term in rule.term_weights(one)])
        weight = rule.product.weight if isinstance(rule, Layer) else arguments.get("weight")
        if operation.name == "mul":
            weight = next((at for at in operation.operands if not at.varies), None)
        if not isinstance(weight, Value):
            return None
        for name in self._names(weight.node.sources, self.scalings):
            # A folded batch norm's gain is that of its layer too.
            while not isinstance(rule, Layer):
                rule = self.propagation.rules[node := node.parents[0]]
            return Step([self.mix(rule.on_inputs(one[None] * rule.product.scale**2))], Slope(name))
        for name in [] if isinstance(rule, Layer) else self._names([weight.node], self.names):
            eps, variances = 1.0, None
            if operation.name in _NORMALISATIONS:
                eps = arguments["eps" if "eps" in arguments else "epsilon"]
                if not arguments.get("training") and (own := arguments.get("running_var")):
                    variances = next(self._names([own.node], self.buffers), None)
            least = 1 if operation.name == "_prelu_kernel" else _LEAST_SLOPE
            copies = node.layout.size / operation.varying[0].layout.size
            mix = self.mix([(operation.varying[0], one * copies)])
            return Step([mix], Slope(name, least, eps, variances))
        return None

    def _names(self, nodes: Any, names: dict[int, str]) -> Iterator[str]:
        tensors = (tensor for node in nodes for tensor in self.stored.get(node, []))
        return (names[id(tensor)] for tensor in tensors if id(tensor) in names)
