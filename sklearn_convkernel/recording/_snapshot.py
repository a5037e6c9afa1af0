"""Running a model, and putting back whatever that changed."""

import random
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import nn

from .._runtime.memory import HOST


class Snapshot:
    """The tensors that a model's modules hold, and the contents of their lists, dicts and sets."""

    def __init__(self, model: nn.Module) -> None:
        # By id. A tensor has its memory and its values, and a container a shallow copy.
        self.tensors: dict[int, tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = {}
        self.containers: dict[int, tuple[Any, list[Any]]] = {}
        pending: list[Any] = [*model.parameters(), *model.buffers()]
        pending += [value for module in model.modules() for value in vars(module).values()]
        while pending:
            item = pending.pop()
            if id(item) in self.tensors or id(item) in self.containers:
                continue
            if isinstance(item, torch.Tensor):
                if item.layout == torch.strided and not (item.is_meta or item.is_nested):
                    self.tensors[id(item)] = item, item.data, item.data.to(HOST, copy=True)
            elif isinstance(item, list | tuple | dict | set | deque):
                self.containers[id(item)] = item, (contents := _contents(item))
                pending += contents

    def holds(self, tensor: torch.Tensor) -> bool:
        """Whether the model had this tensor, with the values that it has now."""
        if id(tensor) not in self.tensors:
            return tensor.is_meta
        return same_values(tensor, self.tensors[id(tensor)][2])

    def restore(self) -> None:
        for container, contents in self.containers.values():
            now = _contents(container)
            if len(now) != len(contents) or not all(map(is_, now, contents)):
                container.clear()
                if isinstance(container, dict):
                    for key, value in zip(contents[::2], contents[1::2], strict=True):
                        container[key] = value
                else:
                    (container.update if isinstance(container, set) else container.extend)(contents)
        for tensor, memory, values in self.tensors.values():
            if not same_values(tensor, values):
                with torch.inference_mode(memory.is_inference()):
                    tensor.data = memory.copy_(values)


@contextmanager
def leaving_no_trace(model: nn.Module, calls_eval: bool = False) -> Iterator[Snapshot]:
    """Eager evaluation mode, with the model and the random generators put back afterwards."""
    cards = sorted({p.device.index for p in model.parameters() if p.is_cuda})
    with ExitStack() as stack:
        snapshot = Snapshot(model)
        stack.callback(snapshot.restore)
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state(legacy=False))  # noqa: NPY002
        # A cast that autocast has kept would hide the weight that it came from.
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        for context in torch.random.fork_rng(cards), torch.no_grad(), evaluating(model, calls_eval):
            stack.enter_context(context)
        stack.enter_context(torch.jit.optimized_execution(False))
        # Compiled code bypasses the dispatcher. Nothing is compiled before this slow import.
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield snapshot


@contextmanager
def evaluating(model: nn.Module, calls_eval: bool = False) -> Iterator[None]:
    """Put a model in evaluation mode, and give each module its attributes back afterwards.

    A model's own `eval` may do more than set the modes, such as change a scale or merge weights.
    """
    states = [(module, module.training, vars(module).copy()) for module in model.modules()]
    try:
        if not (calls_eval and _ran_eval(model)):
            for module in model.modules():
                module.training = False
        yield
    finally:
        for module, training, attributes in states:
            # A scripted module keeps its mode outside its attributes.
            module.training = training
            vars(module).clear()
            vars(module).update(attributes)


def _ran_eval(model: nn.Module) -> bool:
    try:
        model.eval()
    except NotImplementedError:
        # An exported model has its mode built in.
        return False
    return True


def _contents(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return [item for pair in container.items() for item in pair]
    return list(container)


def same_values(tensor: torch.Tensor, values: torch.Tensor) -> bool:
    if (tensor.shape, tensor.dtype) != (values.shape, values.dtype):
        return False
    now = tensor.detach().to(HOST)
    return torch.equal(now, values) or bool(((now == values) | now.isnan() & values.isnan()).all())
