"""Finding writes whose reach depends on how the input lies in memory.

`reshape` and its like return a view for some layouts and batch sizes, and a copy for others.
"""

from collections.abc import Iterator

from ._graph import Graph, Node, Operation

MAYBE_COPIES = {"reshape", "reshape_as", "flatten", "ravel", "contiguous"}


def writes_in_place(graph: Graph) -> bool:
    return any(node.previous and node.varies for at in graph.operations for node in at.results)


def uncertain_writes(graph: Graph) -> Iterator[Operation]:
    """In a pass where those always copy, the writes to one side while the other is still read."""
    last_reads = {_first_state(value.node): len(graph.operations) for value in graph.outputs}
    for time, operation in enumerate(graph.operations):
        for memory in (_first_state(value.node) for value in operation.operands):
            last_reads[memory] = max(time, last_reads.get(memory, 0))
    family: dict[Node, set[Node]] = {}
    for time, operation in enumerate(graph.operations):
        if operation in graph.forced_copies:
            original, copy = _first_state(operation.operands[0].node), operation.results[0]
            family[copy] = family.setdefault(original, {original})
            family[copy].add(copy)
        for memory in (_first_state(node) for node in operation.results if node.previous):
            if any(last_reads.get(at, 0) > time for at in family.get(memory, set()) - {memory}):
                yield operation


def _first_state(node: Node) -> Node:
    while node.previous:
        node = node.previous
    return node
