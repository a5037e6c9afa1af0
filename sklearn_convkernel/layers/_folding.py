"""Following a layer's output through the scalings that count as part of the layer."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from ..recording import Graph, Node, Operation, batch_norm_gains, number, terms
from ._layers import LAYER_TYPES
from ._products import Product


class Fold(NamedTuple):
    """One way that an output goes. The gains are in float64: one, or one for each channel."""

    own_gains: torch.Tensor
    operations: tuple[Operation, ...] = ()
    batch_norm: Any = None
    norm_gains: torch.Tensor = number(1)
    has_learned_gains: bool = False


class Folder:
    def __init__(self, graph: Graph, fold_batchnorm: bool) -> None:
        self.fold_batchnorm, self.stored = fold_batchnorm, graph.stored
        # None stands for the model's caller.
        self.readers: dict[Node, list[Operation | None]] = defaultdict(list)
        for operation in graph.operations:
            for parent in dict.fromkeys(operation.results[0].parents):
                self.readers[parent].append(operation)
        for value in graph.outputs:
            self.readers[value.node].append(None)

    def folds(self, product: Product) -> list[Fold]:
        """Every way that the output goes, those without a batch norm first."""
        node, axis = product.operation.results[0], product.channel_axis
        channels = None
        if axis is not None and not (product.is_linear and product.geometry.groups > 1):
            channels = node.layout.shape[axis], node.layout.strides[axis]
        layer = product.operation.module
        found = self._follow(node, channels, layer, Fold(number(product.scale)))
        return sorted(found, key=lambda fold: fold.batch_norm is not None)

    def _follow(
        self, node: Node, channels: tuple[int, int] | None, layer: nn.Module, fold: Fold
    ) -> Iterator[Fold]:
        for reader in self.readers.get(node) or [None]:
            scaling = reader and _channel_scaling(reader, node, channels)
            if not (reader and scaling):
                yield fold
                continue
            gains, channels_after = scaling
            further = fold._replace(operations=(*fold.operations, reader))
            is_own = reader.module is layer and isinstance(layer, LAYER_TYPES)
            is_learned = self._scales_by_a_parameter(reader)
            if self.fold_batchnorm and _has_gains(reader.module, gains):
                yield further._replace(batch_norm=reader.module, norm_gains=gains)
            elif is_own or (bool((gains == 1).all()) and not is_learned):
                further = further._replace(
                    own_gains=fold.own_gains * gains,
                    has_learned_gains=fold.has_learned_gains or is_learned,
                )
                yield from self._follow(reader.results[0], channels_after, layer, further)
            else:
                yield fold

    def _scales_by_a_parameter(self, operation: Operation) -> bool:
        return operation.name not in ("add", "sub", "rsub") and any(
            tensor.requires_grad
            for value in operation.operands
            for source in value.node.sources
            for tensor in self.stored.get(source, [])
        )


def present_gains(batch_norm: Any) -> torch.Tensor:
    weight = None if batch_norm.weight is None else batch_norm.weight.detach().cpu()
    return batch_norm_gains(number(batch_norm.running_var.cpu()), batch_norm.eps, weight)


def _has_gains(module: nn.Module, gains: torch.Tensor) -> bool:
    """Whether a module is a batch norm with these gains. Frozen ones are of no one class."""
    variances = getattr(module, "running_var", None)
    if not (torch.is_tensor(variances) and hasattr(module, "eps") and hasattr(module, "weight")):
        return False
    tolerance = 4 * torch.finfo(torch.promote_types(variances.dtype, torch.float16)).eps
    return variances.shape == (gains.numel(),) and torch.allclose(
        present_gains(module), gains, rtol=tolerance, atol=0, equal_nan=True
    )


def _channel_scaling(
    operation: Operation, node: Node, channels: tuple[int, int] | None
) -> tuple[torch.Tensor, tuple[int, int] | None] | None:
    """The gains by which an operation scales all of a node, and where the channels are then.

    `channels` is their number and their stride in memory.
    """
    found, result = terms(operation), operation.results[0]
    if not found or len(found) > 1 or result.base or node.base:
        return None
    [(value, factor)] = found
    layout = value.layout
    if value.node is not node or layout.size != node.size or layout.may_overlap:
        return None
    if result.layout.shape != layout.shape:
        return None
    axes = list(zip(layout.shape, layout.strides, strict=True))
    axis = axes.index(channels) if channels in axes else None
    after = None if axis is None else (layout.shape[axis], result.layout.strides[axis])
    gains = number(factor)
    if gains.numel() == 1:
        return gains.reshape(()), after
    if axis is None or gains.numel() != layout.shape[axis]:
        return None
    lies_on_axis = len(axes) - axis <= gains.ndim and gains.shape[axis - len(axes)] > 1
    return (gains.flatten(), after) if lies_on_axis else None
