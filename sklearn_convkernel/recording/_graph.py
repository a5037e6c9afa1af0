"""What a forward pass did: its operations, and the states of memory that they read and wrote.

A view is no operation, only a layout in which memory is read, and an in-place operation gives the
memory a new state. Tensors that share memory thus need no further care.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_leaves


class Layout(NamedTuple):
    """Where the elements of a tensor lie in flat memory."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout":
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def end(self) -> int:
        reach = sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        return self.offset + reach + 1 if self.size else 0

    @property
    def may_overlap(self) -> bool:
        reach = 0
        for stride, n in sorted(zip(self.strides, self.shape, strict=True)):
            if n > 1 and stride <= reach:
                return bool(self.size)
            reach += (n - 1) * stride
        return False

    def view(self, memory: torch.Tensor) -> torch.Tensor:
        return memory.as_strided(self.shape, self.strides, self.offset)

    def permuted(self, *axes: int) -> "Layout":
        shape, strides = (tuple(values[axis] for axis in axes) for values in self[:2])
        return Layout(shape, strides, self.offset)

    def add_to(self, memory: torch.Tensor, values: torch.Tensor) -> None:
        """The adjoint of `view`."""
        if self.may_overlap:
            places = self.view(torch.arange(len(memory))).flatten()
            memory.index_add_(0, places, values.expand(self.shape).flatten())
        else:
            self.view(memory).add_(values)


@dataclass(eq=False, repr=False)
class Node:
    """A state of one block of memory.

    Result number `result` of `operation` fills `layout`, over the `previous` state if any.
    Memory that was there before the pass has no operation. A node that `varies` depends on the
    input or on chance. Any other was computed from the nodes in `sources` alone.
    """

    order: int
    size: int
    dtype: torch.dtype
    device: torch.device
    layout: Layout
    varies: bool
    operation: "Operation | None" = None
    result: int = 0
    previous: "Node | None" = None
    sources: frozenset["Node"] = frozenset()

    @property
    def base(self) -> "Node | None":
        """The previous state, if the operation left some of it."""
        return self.previous if self.layout.size < self.size or self.layout.may_overlap else None

    @property
    def parents(self) -> list["Node"]:
        """The varying nodes that this one was computed from."""
        read = [value.node for value in self.operation.operands] if self.operation else []
        return [node for node in (*read, self.base) if node and node.varies]

    @property
    def whole(self) -> "Value":
        return Value(self, Layout((self.size,), (1,), 0), self.dtype)


@dataclass(frozen=True, repr=False)
class Value:
    """A tensor as it was read. `constant` is a copy on the host, if it does not vary."""

    node: Node
    layout: Layout
    dtype: torch.dtype
    constant: Any = field(default=None, compare=False)

    @property
    def varies(self) -> bool:
        return self.node.varies

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape


@dataclass(eq=False, repr=False)
class Operation:
    """A call of one of torch's operators, by the name of its out-of-place form.

    `arguments` has the names of the operator's schema, and a `Value` for each tensor that is read.
    """

    name: str
    arguments: dict[str, Any]
    module: nn.Module
    module_name: str
    is_random: bool = False
    results: list[Node] = field(default_factory=list)

    @cached_property
    def operands(self) -> list[Value]:
        return [leaf for leaf in tree_leaves(self.arguments) if isinstance(leaf, Value)]

    @property
    def varying(self) -> list[Value]:
        return [value for value in self.operands if value.varies]

    def varies_only_in(self, *names: str) -> bool:
        others = [value for name, value in self.arguments.items() if name not in names]
        return not any(isinstance(leaf, Value) and leaf.varies for leaf in tree_leaves(others))

    def __str__(self) -> str:
        kind = type(self.module).__name__
        place = f"module {self.module_name!r}" if self.module_name else "the model"
        return f"{self.name} in {place} ({kind})"


@dataclass(repr=False)
class Graph:
    """`escapes` let varying values out of torch. `stored` has the model's own tensors.

    `lazily_negated` read a tensor whose sign is not in its memory. `forced_copies` could be views.
    """

    operations: list[Operation] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    escapes: list[Operation] = field(default_factory=list)
    lazily_negated: list[Operation] = field(default_factory=list)
    forced_copies: set[Operation | None] = field(default_factory=set)
    stored: dict[Node, list[torch.Tensor]] = field(default_factory=dict)


def ancestors(values: Iterable[Value]) -> list[Node]:
    """The varying nodes behind some values, their own included, from the first to the last."""
    found: set[Node] = set()
    pending = [value.node for value in values if value.varies]
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.parents
    return sorted(found, key=lambda node: node.order)
