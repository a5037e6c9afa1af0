"""A forward pass as a graph of operations, recorded without changing the model."""

from ._aliasing import uncertain_writes, writes_in_place
from ._graph import Graph, Layout, Node, Operation, Value, ancestors
from ._padding import Padding, find_padding, image_in
from ._pointwise import BATCH_NORMS, batch_norm_gains, number, slope, terms
from ._recorder import (
    Call,
    check_model,
    check_recorder,
    held_tensors,
    is_parametrization,
    lazy_error,
    record,
)
from ._replay import (
    AVERAGES,
    COPIES,
    NEAREST,
    Reader,
    has_unordered_writes,
    memory_of,
    replay,
    without_constants,
)
from ._snapshot import Snapshot, evaluating, leaving_no_trace, same_values

__all__ = [
    "AVERAGES",
    "BATCH_NORMS",
    "COPIES",
    "NEAREST",
    "Call",
    "Graph",
    "Layout",
    "Node",
    "Operation",
    "Padding",
    "Reader",
    "Snapshot",
    "Value",
    "ancestors",
    "batch_norm_gains",
    "check_model",
    "check_recorder",
    "evaluating",
    "find_padding",
    "has_unordered_writes",
    "held_tensors",
    "image_in",
    "is_parametrization",
    "lazy_error",
    "leaving_no_trace",
    "memory_of",
    "number",
    "record",
    "replay",
    "same_values",
    "slope",
    "terms",
    "uncertain_writes",
    "without_constants",
    "writes_in_place",
]
