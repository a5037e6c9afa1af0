"""Finding the padding round a convolution's input, however the model wrote it.

Every element gets a label. The operations that copied the input together are run again on the
labels, which shows the elements that are copies of others, and those that are constants.
"""

from typing import NamedTuple

import numpy as np
import torch

from .._runtime.memory import HOST
from ._graph import Node, Operation, Value
from ._replay import COPIES, has_unordered_writes, memory_of, replay, without_constants

# Circular padding in three dimensions takes seven operations.
_MOST_OPERATIONS = 24
_CONSTANT = 0


class Border(NamedTuple):
    """The image's pixel, or -1, at each place of a padded axis, and where the image begins."""

    sources: np.ndarray
    start: int


class Padding(NamedTuple):
    """A border for each spatial axis, and the operations that made them. Both empty if none."""

    borders: list[Border]
    operations: list[Operation]


def find_padding(images: Value) -> Padding:
    found = Padding([], [])
    if not _is_copy(images.node):
        return found
    labeller = _Labeller(constants_count=not images.varies)
    labels, n_pixels = labeller.read(images), images.layout.size
    undone: list[Operation | None] = []
    while len(undone) < _MOST_OPERATIONS and (copies := list(filter(_is_copy, labeller.firsts))):
        node = max(copies, key=lambda node: node.order)
        labels = labeller.undo(node, labels)
        undone.append(node.operation)
        if (borders := _borders(labels)) and (
            inside := image_in(labels, borders).numel()
        ) < n_pixels:
            found, n_pixels = Padding(borders, list(filter(None, undone))), inside
    return found


class _Labeller:
    """Gives each node's memory a range of labels, which begins at its entry in `firsts`."""

    def __init__(self, constants_count: bool) -> None:
        self.constants_count = constants_count
        self.firsts: dict[Node, int] = {}
        self.n_labels = _CONSTANT + 1

    def read(self, value: Value) -> torch.Tensor:
        node = value.node
        if not (node.varies or self.constants_count):
            return torch.full(value.shape, _CONSTANT, dtype=torch.float64)
        if node not in self.firsts:
            self.firsts[node] = self.n_labels
            self.n_labels += node.size
        return value.layout.view(torch.arange(node.size, dtype=torch.float64) + self.firsts[node])

    def undo(self, node: Node, labels: torch.Tensor) -> torch.Tensor:
        """Replace the labels of a node by those of the elements that were copied into it."""
        assert node.operation
        places = labels.long() - self.firsts.pop(node)
        read = without_constants(node.operation, self.read, HOST) if node.varies else self.read
        base = self.read(node.base.whole) if node.base else None
        origins = memory_of(node, replay(node.operation, read), base)
        is_inside = (places >= 0) & (places < node.size)
        return torch.where(is_inside, origins[places.clamp_(0, node.size - 1)], labels)


def _is_copy(node: Node) -> bool:
    if not (node.operation and node.operation.name in COPIES and node.size):
        return False
    return (
        node.dtype.is_floating_point
        and not has_unordered_writes(node)
        and all(
            value.constant is not None
            or (
                value.dtype.is_floating_point
                and value.dtype == value.node.dtype
                and value.node.size
            )
            for value in node.operation.operands
        )
    )


def _borders(labels: torch.Tensor) -> list[Border] | None:
    """Guess each border from one line of pixels, and check the guess on all of them."""
    plane = labels[0, 0]
    pixel = np.unravel_index(int(plane.argmax()), plane.shape)
    borders = []
    for axis in range(plane.ndim):
        line = plane.movedim(axis, -1)[tuple(np.delete(pixel, axis).tolist())]
        if (border := _border(np.array(line.tolist()))) is None:
            return None
        borders.append(border)
    padded = image_in(labels, borders)
    for axis, border in enumerate(borders, 2):
        sources = torch.from_numpy(border.sources)
        is_constant = (sources < 0).view(-1, *[1] * (labels.ndim - axis - 1))
        padded = padded.index_select(axis, sources.clamp(min=0)).masked_fill_(
            is_constant, _CONSTANT
        )
    return borders if torch.equal(padded, labels) else None


def _border(line: np.ndarray) -> Border | None:
    pixels = np.unique(line[line != _CONSTANT])
    for ordered in (pixels, pixels[::-1]) if len(pixels) else ():
        for start in np.flatnonzero(line == ordered[0]):
            if np.array_equal(line[start : start + len(pixels)], ordered):
                ranks = np.searchsorted(pixels, line)
                ranks = ranks if ordered is pixels else len(pixels) - 1 - ranks
                return Border(np.where(line == _CONSTANT, -1, ranks), int(start))
    return None


def image_in(padded: torch.Tensor, borders: list[Border]) -> torch.Tensor:
    for axis, (sources, start) in enumerate(borders, 2):
        padded = padded.narrow(axis, start, int(sources.max()) + 1)
    return padded
