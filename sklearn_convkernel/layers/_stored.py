"""Tracing the weight of a product back to the tensors that the model stores."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from ..recording import Graph, Layout, Node, Snapshot, is_parametrization
from ._products import Product

# The older weight_norm, spectral_norm and pruning keep a weight under these names.
_WEIGHT_NAMES = ("weight", "weight_orig", "weight_v")


class Part(NamedTuple):
    """Some of a tensor's elements: their layout once its axes, in this order, are flattened."""

    axis_order: tuple[int, ...]
    layout: Layout


@dataclass(frozen=True)
class Slot:
    """A filter that is a module's parameter or buffer, or a part of one."""

    module: nn.Module
    attribute: str
    part: Part | None = None

    @property
    def tensor(self) -> torch.Tensor:
        return getattr(self.module, self.attribute)

    def filter_in(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.part is None:
            return tensor[..., None] if tensor.ndim == 2 else tensor
        order, (shape, strides, offset) = self.part
        return tensor.permute(order).reshape(-1)[offset:].as_strided(shape, strides)


class Origin(NamedTuple):
    """The module that a weight belongs to. `slot` is None if it is computed, or changed in use."""

    module: nn.Module
    name: str
    slot: Slot | None
    sources: list[torch.Tensor]


class Origins:
    def __init__(self, names: dict[nn.Module, str], graph: Graph, snapshot: Snapshot) -> None:
        self.names, self.stored, self.snapshot = names, graph.stored, snapshot
        self.holders = defaultdict(list)
        for module in (module for module in names if not is_parametrization(names[module])):
            for attribute, tensor in own_tensors(module).items():
                self.holders[id(tensor)].append((module, attribute))
            for attribute, chain in getattr(module, "parametrizations", {}).items():
                for tensor in own_tensors(chain).values():
                    self.holders[id(tensor)].append((module, attribute))

    def of(self, product: Product) -> Origin:
        running = product.operation.module
        leaves = sorted(product.weight.node.sources, key=lambda node: node.order)
        sources = [tensor for node in leaves for tensor in self.stored.get(node, [])]
        node, layout = _before_casts(product.weight.node, product.filter_layout)
        candidates = []
        for tensor in sources:
            is_read = any(tensor is other for other in self.stored.get(node, []))
            for module, attribute in self.holders[id(tensor)]:
                slot = _slot(module, attribute, tensor, layout) if is_read and layout else None
                slot = slot if slot and self.snapshot.holds(tensor) else None
                is_trained = isinstance(tensor, nn.Parameter)
                rank = bool(slot), tensor.ndim > 1, module is running, is_trained, tensor.numel()
                candidates.append((rank, module, attribute, slot))
        if not candidates:
            return Origin(running, self.names[running], None, [])
        _, module, attribute, slot = max(candidates, key=lambda candidate: candidate[0])
        path = [self.names[module], "" if attribute in _WEIGHT_NAMES else attribute]
        return Origin(module, ".".join(filter(None, path)), slot, sources)


def own_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    options = {"recurse": False, "remove_duplicate": False}
    return dict([*module.named_parameters("", **options), *module.named_buffers("", **options)])


def _before_casts(node: Node, layout: Layout | None) -> tuple[Node, Layout | None]:
    """Look through the copies that autocast and the like make of a weight."""
    while layout and node.operation and node.operation.name in ("_to_copy", "clone"):
        [original] = node.operation.operands
        if original.layout.strides != node.layout.strides or not original.dtype.is_floating_point:
            break
        node, layout = original.node, layout._replace(offset=layout.offset + original.layout.offset)
    return node, layout


def _slot(module: nn.Module, attribute: str, tensor: torch.Tensor, layout: Layout) -> Slot | None:
    if own_tensors(module).get(attribute) is not tensor:
        return None
    whole = Slot(module, attribute)
    if _same_elements(Layout.of(whole.filter_in(tensor)), layout):
        return whole
    own = Layout.of(tensor)
    is_inside = own.offset <= layout.offset and layout.end <= own.end
    if not is_inside or layout.may_overlap or own.may_overlap or own.end != own.offset + own.size:
        return None
    order = tuple(sorted(range(tensor.ndim), key=lambda axis: -own.strides[axis]))
    return Slot(module, attribute, Part(order, layout._replace(offset=layout.offset - own.offset)))


def _same_elements(left: Layout, right: Layout) -> bool:
    return (left.shape, left.offset) == (right.shape, right.offset) and all(
        n == 1 or a == b for n, a, b in zip(left.shape, left.strides, right.strides, strict=True)
    )
