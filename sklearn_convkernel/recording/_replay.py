"""Running recorded operations that copy or average again, without their constant part."""

from collections.abc import Callable

import torch
from torch.utils._pytree import tree_map_only

from ._graph import Node, Operation, Value
from ._pointwise import IDENTITIES


def _each_dimension(*patterns: str) -> set[str]:
    return {pattern.format(n_axes) for pattern in patterns for n_axes in (1, 2, 3)}


# Each element of the result is an element of an operand, or a constant.
COPIES = {
    *("cat", "stack", "flip", "roll", "rot90", "repeat", "index", "index_select", "gather"),
    *("constant_pad_nd", "masked_fill", "where", "tril", "triu", "im2col"),
    *("pixel_shuffle", "pixel_unshuffle", "channel_shuffle"),
    *_each_dimension("reflection_pad{}d", "replication_pad{}d"),
    *IDENTITIES,
}
# Each is a sum of elements with weights that are not negative.
AVERAGES = {
    *("sum", "mean", "cumsum", "col2im", "_unsafe_index"),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"),
    "_upsample_bilinear2d_aa",
    *_each_dimension("avg_pool{}d", "_adaptive_avg_pool{}d", "adaptive_avg_pool{}d"),
}
NEAREST = _each_dimension("upsample_nearest{}d", "_upsample_nearest_exact{}d")

Reader = Callable[[Value], torch.Tensor]


def replay(operation: Operation, read: Reader) -> torch.Tensor:
    """The result, with `read` for the operands and 0 for any fill value."""
    arguments = tree_map_only(Value, read, operation.arguments)
    if operation.name in IDENTITIES:
        return arguments[IDENTITIES[operation.name]].expand(operation.results[0].layout.shape)
    if "value" in arguments and not torch.is_tensor(arguments["value"]):
        arguments["value"] = 0
    if "dtype" in arguments:
        arguments["dtype"] = None
    return getattr(torch.ops.aten, operation.name)(**arguments)


def without_constants(operation: Operation, read: Reader, device: torch.device) -> Reader:
    """Extend a reader of varying values: masks and indices are as they were, and the rest is 0."""
    selectors = [operation.arguments.get(name) for name in ("index", "mask", "condition")]
    selectors += operation.arguments.get("indices", [])

    def read_any(value: Value) -> torch.Tensor:
        if value.varies:
            return read(value)
        if any(value is selector for selector in selectors):
            return value.constant.to(device, copy=True)
        return torch.zeros(value.shape, dtype=torch.float64, device=device)

    return read_any


def memory_of(node: Node, result: torch.Tensor, base: torch.Tensor | None) -> torch.Tensor:
    """A node's flat memory, from its operation's result and the memory of its base."""
    memory = result.new_zeros(node.size) if base is None else base.clone()
    node.layout.view(memory).copy_(result)
    return memory


def has_unordered_writes(node: Node) -> bool:
    """Whether its operation wrote over what it had yet to read, which has no defined result."""
    assert node.operation
    if node.layout.may_overlap:
        return True
    layouts = {value.layout for value in node.operation.operands if value.node is node.previous}
    if not (layouts := layouts - {node.layout}):
        return False
    written = torch.zeros(node.size, dtype=torch.bool)
    node.layout.view(written).fill_(True)
    return any(layout.view(written).any() for layout in layouts)
