"""Recording a model, and making sure that the record holds for every input of that shape."""

import pickle
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ..recording import (
    Graph,
    Node,
    Value,
    ancestors,
    check_model,
    held_tensors,
    leaving_no_trace,
    record,
    same_values,
    uncertain_writes,
    writes_in_place,
)
from ._rules import unbounded


def fixed_graph(model: nn.Module, example: Any) -> Graph:
    """The model's outputs, as functions of the floating-point tensors in `example`."""
    check_model(model)
    if len(held_tensors(example)) > sum(map(torch.is_tensor, tree_leaves(example))):
        raise TypeError(
            "example has a tensor inside an object, where it cannot be varied. Wrap the model in "
            "one that takes plain tensors, or tuples, lists and dicts of them."
        )
    with leaving_no_trace(model, calls_eval=True):
        generators = _generator_states()
        graph = record(
            model, tree_map_only(torch.Tensor, torch.clone, example), torch.is_floating_point
        )
        if not any(t.is_floating_point() and t.numel() for t in held_tensors(example)):
            raise ValueError(
                "example holds no floating-point values, so the model has no slope. Pass images as "
                "floats, and for a model of tokens bound the part after the embedding."
            )
        _check_self_contained(graph)
        if _generator_states() != generators:
            raise ValueError(
                "No Lipschitz bound for this model: it draws random numbers with Python or NumPy, "
                "even in evaluation mode."
            )
        # Work that torch does not see, in an extension or a thread, looks like a constant.
        again = record(model, _perturbed(example), torch.is_floating_point)
        if writes_in_place(graph):
            _check_aliasing(record(model, _perturbed(example), torch.is_floating_point, True))
    _check_self_contained(again)
    for (place, first), (_, second) in zip(_parts(graph), _parts(again), strict=False):
        if not _agree(first, second):
            raise ValueError(
                f"No Lipschitz bound for this model: {place} differs between two passes in a way "
                "that torch's operations do not explain. The model keeps state, or computes "
                "outside torch or in another thread. For a DataParallel, pass its module."
            )
    return graph


def _check_aliasing(graph: Graph) -> None:
    for operation in uncertain_writes(graph):
        raise unbounded(
            operation,
            "it writes in place beside a reshape, flatten or contiguous, which is a view for some "
            "inputs and a copy for others. Use view or clone there, or work out of place",
        )


def _check_self_contained(graph: Graph) -> None:
    for operation in graph.lazily_negated:
        raise unbounded(operation, "it reads a part of a conjugate. Work on real tensors")
    for operation in graph.escapes:
        raise unbounded(
            operation,
            "it hands values that depend on the input to Python, as an `if`, `.item()`, a mask or "
            "`.numpy()` does, so other inputs may take another path. Use tensor operations",
        )
    if not graph.outputs:
        raise ValueError("The model returns no tensor, so there is nothing to bound.")


def _generator_states() -> Any:
    return random.getstate(), pickle.dumps(np.random.get_state(legacy=False))  # noqa: NPY002


def _perturbed(example: Any) -> Any:
    generator = np.random.default_rng(0)

    def perturb(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point():
            return tensor.clone()
        noise = torch.from_numpy(np.asarray(generator.standard_normal(tensor.shape), np.float32))
        return tensor.clone().mul_(0.75).add_(noise.to(tensor.device))

    return tree_map_only(torch.Tensor, perturb, example)


def _parts(graph: Graph) -> Iterator[tuple[str, Any]]:
    """Everything that the bound rests on, each with the name of its place in the model."""
    nodes = ancestors(graph.outputs)
    numbers: dict[Node | None, int] = {node: number for number, node in enumerate(nodes)}

    def describe(leaf: Any) -> Any:
        if not isinstance(leaf, Value):
            return leaf if isinstance(leaf, int | float | str) else type(leaf)
        return (numbers[leaf.node], leaf.layout) if leaf.varies else leaf.constant

    for node in nodes:
        if operation := node.operation:
            yield str(operation), (operation.name, node.layout, numbers.get(node.base))
            for leaf in tree_leaves(operation.arguments):
                yield str(operation), describe(leaf)
    for value in graph.outputs:
        yield "its output", describe(value)
    yield "its output", "the end"


def _agree(first: Any, second: Any) -> bool:
    if torch.is_tensor(first) and torch.is_tensor(second):
        return first.is_meta or same_values(first, second)
    return repr(first) == repr(second)
