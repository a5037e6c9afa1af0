"""Finding the layers of a model in a recorded forward pass, each as it really runs."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from ..operators import Geometry, most_repeats
from ..recording import (
    Operation,
    check_model,
    find_padding,
    lazy_error,
    leaving_no_trace,
    number,
    record,
)
from ._folding import Fold, Folder, present_gains
from ._layers import (
    LAYER_TYPES,
    check_weights,
    filter_of,
    has_plain_weight,
    settings_of,
    why_unreadable,
)
from ._products import Product, per_weight, read_product
from ._stored import Origin, Origins, Slot
from ._uncounted import Omission, omissions, owns_weights


@dataclass(frozen=True, eq=False)
class Use:
    """A layer at one input size, with the batch norm that follows it there if that is folded.

    `weight` is where the filter is stored or, if it is computed, the filter that ran. A convolution
    that did not run has no input size. `padding_gain` is that of padding outside the geometry.
    """

    name: str
    module: nn.Module
    weight: Slot | torch.Tensor
    input_size: tuple[int, ...] | None
    geometry: Geometry
    transposed: bool
    fold: Fold
    padding_gain: float = 1.0

    @property
    def is_linear(self) -> bool:
        return self.input_size == ()

    @property
    def batch_norm(self) -> Any:
        return self.fold.batch_norm

    @property
    def slot(self) -> Slot:
        assert isinstance(self.weight, Slot)
        return self.weight

    def checked_filter(self) -> torch.Tensor:
        weight = self.weight
        filter_ = weight.filter_in(weight.tensor) if isinstance(weight, Slot) else weight
        check_weights(filter_, f"The weight of layer {self.name!r}")
        check_weights(self.fold.norm_gains, f"The batch norm after layer {self.name!r}")
        check_weights(self.fold.own_gains, f"The scale of layer {self.name!r}")
        return filter_

    def gains(self, filter_: torch.Tensor) -> torch.Tensor:
        """The factor of each weight, in float64, once the scalings are folded into the layer."""
        gains = (self.fold.own_gains * self.fold.norm_gains).to(filter_.device)
        return per_weight(gains, filter_, self.geometry.groups, self.transposed)

    def refreshed(self) -> "Use":
        """With the statistics that the batch norm has now."""
        if self.batch_norm is None:
            return self
        return replace(self, fold=self.fold._replace(norm_gains=present_gains(self.batch_norm)))

    def repeats(self, other: "Use") -> bool:
        def parts(use: Use) -> tuple[Any, ...]:
            return use.name, use.geometry, use.transposed, use.batch_norm, use.padding_gain

        if parts(self) != parts(other) or not torch.equal(
            *(u.fold.own_gains for u in (self, other))
        ):
            return False
        if isinstance(self.weight, Slot) or isinstance(other.weight, Slot):
            return isinstance(other.weight, Slot) and other.weight == self.weight
        return torch.equal(self.weight, other.weight)


class Trace(NamedTuple):
    uses: list[Use]
    names: dict[nn.Module, str]
    omitted: dict[nn.Module, Omission]


def trace(model: nn.Module, example: Any, fold_batchnorm: bool) -> Trace:
    check_model(model)
    names = {module: name for name, module in model.named_modules()}
    uses: dict[nn.Module, list[Use]] = defaultdict(list)
    counted: set[Operation] = set()
    read: set[torch.Tensor] = set()
    with leaving_no_trace(model) as snapshot:
        # A tensor that is given twice stays one, since attention takes another path if it is.
        copied = tree_map_only(torch.Tensor, cache(torch.clone), example)
        graph = record(model, copied, is_input=lambda tensor: True)
        for name, module in model.named_modules():
            if module not in names and owns_weights(module, name):
                raise lazy_error(name)
        origins, folder = Origins(names, graph, snapshot), Folder(graph, fold_batchnorm)
        for product in filter(None, map(read_product, graph.operations)):
            origin = origins.of(product)
            if not _is_layer(product, origin):
                continue
            counted |= {product.operation, *product.padding.operations}
            read.update(origin.sources)
            for fold in folder.folds(product):
                counted.update(fold.operations)
                use = _use(product, origin, fold._replace(operations=()))
                if not any(map(use.repeats, uses[origin.module])):
                    uses[origin.module].append(use)
        ran = {operation.module for operation in graph.operations if operation.varying}
        for module, name in names.items():
            if module not in uses and module not in ran and why_unreadable(module) is None:
                uses[module] = [_idle_use(module, name)]
                read.update(module.parameters())
    ordered = [use for module in names for use in uses.get(module, [])]
    folded = {use.batch_norm for use in ordered}
    uncounted = [op for op in graph.operations if op.varying and op not in counted]
    return Trace(ordered, names, omissions(names, set(uses), folded, read, uncounted))


def _is_layer(product: Product, origin: Origin) -> bool:
    """A convolution of constants is a layer only if a layer runs it: it may compute a weight."""
    return product.operand.varies or (
        origin.slot is not None and isinstance(product.operation.module, LAYER_TYPES)
    )


def _use(product: Product, origin: Origin, fold: Fold) -> Use:
    borders = find_padding(product.operand).borders if product.transposed else []
    copies = math.prod(most_repeats(border.sources) for border in borders)
    return Use(
        origin.name,
        origin.module,
        origin.slot or product.filter,
        product.input_size,
        product.geometry,
        product.transposed,
        fold,
        math.sqrt(copies),
    )


def _idle_use(layer: nn.Module, name: str) -> Use:
    filter_, settings = filter_of(layer), settings_of(layer)
    return Use(
        name,
        layer,
        Slot(layer, "weight") if has_plain_weight(layer) else filter_,
        () if settings.is_linear else None,
        settings.geometry(tuple(filter_.shape), None),
        settings.transposed,
        Fold(number(1)),
    )
