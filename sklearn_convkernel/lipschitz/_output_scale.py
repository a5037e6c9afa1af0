"""The hooks that scale a model's outputs down to a bound."""

import math
from contextlib import nullcontext
from contextvars import ContextVar
from threading import Lock
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ..layers import why_unreadable
from ..recording import Call, Graph, held_tensors
from ._bound import lipschitz_bound
from ._fixed_graph import fixed_graph
from ._formula import Formula
from ._opaque import Remembered, aside, eagerly
from ._sizes import blank

# The model's buffers: the share of the formula that its certificate was at first, and the factor
# that stays when the constraint is removed.
TIGHTNESS, FIXED_SCALE = "lipschitz_tightness", "lipschitz_scale"
_MARGIN = 1e-6
# The hooks whose own pass this is, which they leave unscaled. Other threads wait for their result.
_certifying: ContextVar[tuple[Any, ...]] = ContextVar("certifying", default=())
_turn = Lock()


def scaled(output: Any, factor: Any) -> Any:
    return tree_map_only(
        torch.Tensor, lambda at: at * factor if at.is_floating_point() else at, output
    )


def fixed_scale(model: nn.Module, args: Any, output: Any) -> Any:
    return scaled(output, getattr(model, FIXED_SCALE))


class OutputScale:
    """A forward hook. Training goes by the formula, and evaluation by the certificate too."""

    def __init__(self, formula: Formula, bound: float, example: Call, mixes_images: bool) -> None:
        self.formula, self.bound, self.mixes_images = formula, bound, mixes_images
        self.example = self.latest = blank(example)
        self.certified, self.is_busy = Remembered(), False

    def __call__(self, model: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        if self.is_busy and self in _certifying.get():
            return output
        factor = self.estimated(model)
        if not model.training:
            factor = factor.clamp(max=eagerly(self.certified_factor)(model, Call(args, kwargs)))
        return scaled(output, factor)

    def estimated(self, model: nn.Module) -> torch.Tensor:
        tightness = model.get_buffer(TIGHTNESS)
        log = self.formula.log_bound(model, tightness.device) + tightness.log()
        return (math.log(self.bound) - log).clamp(max=0).exp()

    def certified_factor(self, model: nn.Module, call: Call) -> float:
        """Labels and options may change the slope, so it is for the values that those have."""
        leaves = tree_leaves(tuple(call))
        labels = [at for at in leaves if torch.is_tensor(at) and not at.is_floating_point()]
        is_whole = bool(labels) or self.mixes_images
        key = repr(tree_map_only(torch.Tensor, lambda at: at.shape[not is_whole :], call))

        def remembered() -> float:
            self.latest = own = blank(call) if is_whole else _with_batch_of(self.example, call)
            tensors = [*model.parameters(), *model.buffers(), *labels]
            return self.certified(tensors, key, lambda: self.factor_at(model, own))

        with nullcontext() if _certifying.get() else _turn:
            return aside(remembered)

    def final_factor(self, model: nn.Module) -> float:
        """That of evaluation mode, for the example and for the latest call in that mode."""
        calls = [self.example, *[self.latest] * (self.latest is not self.example)]
        calls = [_moved_to(model, call) for call in calls]
        return min(
            float(self.estimated(model).detach()), *(self.factor_at(model, at) for at in calls)
        )

    @torch.no_grad()
    def leave(self, model: nn.Module, factor: float) -> None:
        """Give a model that has lost this hook its factor, in the last layer if that will do."""
        like = model.get_buffer(TIGHTNESS)
        delattr(model, TIGHTNESS)
        if factor == 1:
            return
        graph = fixed_graph(model, _moved_to(model, self.example))
        if own := _last_layers_tensors(graph):
            for tensor in own:
                tensor *= factor * (1 - torch.finfo(tensor.dtype).eps)
        else:
            model.register_buffer(FIXED_SCALE, like.new_full((), factor, dtype=torch.float32))
            model.register_forward_hook(fixed_scale)

    def factor_at(self, model: nn.Module, call: Call) -> float:
        self.is_busy, token = True, _certifying.set((*_certifying.get(), self))
        try:
            own = lipschitz_bound(model, call)
        finally:
            self.is_busy = False
            _certifying.reset(token)
        # The factor is rounded to the outputs' dtype.
        margin = max(
            _MARGIN,
            *(2 * torch.finfo(at.dtype).eps for at in held_tensors(call) if at.is_floating_point()),
        )
        return min(1, self.bound * (1 - margin) / own) if own > self.bound * (1 - margin) else 1


def _last_layers_tensors(graph: Graph) -> list[torch.Tensor]:
    """Those of a plain layer that gives the one output, if nothing else uses them."""
    operation = graph.outputs[0].node.operation if len(graph.outputs) == 1 else None
    if not operation or graph.outputs[0].node.base or why_unreadable(operation.module):
        return []
    own: list[torch.Tensor] = [*operation.module.parameters()]
    stored = {
        node
        for node, tensors in graph.stored.items()
        if any(at is tensor for at in own for tensor in tensors)
    }
    readers = {at for at in graph.operations for value in at.operands if value.node in stored}
    return own if readers == {operation} else []


def _moved_to(model: nn.Module, call: Call) -> Call:
    """A stored call, for a model that may have gone to another device or dtype since."""
    if (like := next(model.parameters(), None)) is None:
        return call
    return tree_map_only(
        torch.Tensor, lambda at: at.to(like if at.is_floating_point() else like.device), call
    )


def _with_batch_of(example: Call, call: Call) -> Call:
    """Blank, with as many images as in the example, which is enough."""
    counts = iter(len(at) if at.ndim else 0 for at in held_tensors(example))

    def resized(tensor: torch.Tensor) -> torch.Tensor:
        count = next(counts, 0)
        shape = (count, *tensor.shape[1:]) if count and tensor.ndim else tensor.shape
        return torch.zeros(shape, dtype=tensor.dtype, device=tensor.device)

    return tree_map_only(torch.Tensor, resized, call)
