"""Distances within which a classifier's label cannot change."""

import math
from typing import Any

import torch
from torch import nn

from .._runtime.device import resolve_device
from .._runtime.memory import TILE_VALUES, require_memory, spans
from .._runtime.precision import full_precision
from .._sklearn.parameters import check_integer
from ..operators import Chance
from ..recording import Value, held_tensors, leaving_no_trace
from ._blocks import Block
from ._fixed_graph import fixed_graph
from ._propagation import Propagation

# The last layers are taken as one matrix while the classes times their memory is at most this.
_MOST_VALUES = 2**25


def certified_radius(
    model: nn.Module,
    images: torch.Tensor,
    *,
    batch_size: int = 128,
    failure_probability: float | None = None,
    random_state: Any = None,
    device: str = "auto",
) -> torch.Tensor:
    """For each image, a Euclidean distance within which the model's label for it cannot change.

    The gap between the scores of two classes changes no faster than the distance between their
    rows of the last linear layers, times the `lipschitz_bound` of what comes before those. The
    model runs in evaluation mode, and is left as it was.

    Parameters
    ----------
    model : torch.nn.Module
        It gives a score for each class, and its label is that of the largest score.
    images : tensor of shape (n_images, ...)
        As the model takes them, and on its device. The radii are in their unit, so put any
        normalisation inside the model.
    batch_size : int, default=128
        The images in one forward pass.
    failure_probability : float, default=None
        Give larger, probabilistic radii: any of them is wrong with at most this probability. None
        gives radii that always hold.
    random_state : int, RandomState instance or None, default=None
        The seed of the probabilistic bound.
    device : str, default="auto"
        Where the layers' norms are computed. The forward pass runs where the model is.

    Returns
    -------
    radii : tensor of shape (n_images,)
        On the device of the images: float64 for float64 images, and otherwise float32. They are
        for the label that the model gives, whether or not that is the right one.

    Examples
    --------
    >>> import torch
    >>> from sklearn_convkernel import certified_radius
    >>> model = torch.nn.Linear(2, 2, bias=False)
    >>> model.weight.data[:] = torch.tensor([[1, 0], [-1, 0]])
    >>> certified_radius(model, torch.tensor([[3.0, 1.0], [-0.5, 2.0]]))
    tensor([3.0000, 0.5000])
    """
    check_integer("batch_size", batch_size, 1)
    where, chance = resolve_device(device), Chance.of(failure_probability, random_state)
    if not (torch.is_tensor(images) and images.is_floating_point() and images.ndim and len(images)):
        raise TypeError("images must be a floating-point tensor with at least one image.")
    if not images.isfinite().all():
        raise ValueError("images contains NaN or infinity.")
    with torch.inference_mode(False), torch.no_grad(), full_precision(images.device):
        output = _scores_value(fixed_graph(model, images[:1]).outputs)
        scores, rounding = _scores(model, images, batch_size)
        slopes = _gap_slopes(output, where, chance)
    radii = []
    for part in spans(len(scores), TILE_VALUES // scores.shape[1]):
        best, labels = scores[part].max(dim=1, keepdim=True)
        gaps = best - scores[part] - rounding * scores[part].abs().amax(dim=1, keepdim=True)
        distances = torch.where(gaps > 0, gaps / slopes[labels[:, 0]], 0)
        radii.append(distances.scatter_(1, labels, math.inf).amin(dim=1))
    return torch.cat(radii).to(images.device, torch.promote_types(images.dtype, torch.float32))


def _scores_value(outputs: list[Value]) -> Value:
    shapes = [value.shape for value in outputs]
    if len(shapes) != 1 or len(shapes[0]) != 2 or shapes[0][0] != 1 or shapes[0][1] < 2:
        raise ValueError(
            "The model must return one tensor of shape (n_images, n_classes); for one image it "
            f"returns {', '.join(map(str, shapes))}. Turn a single score s into the two (0, s)."
        )
    [scores] = outputs
    operation = scores.node.operation if scores.varies else None
    if operation and operation.name == "_log_softmax" and scores.layout == scores.node.layout:
        # It leaves the gaps between the scores as they are.
        return operation.varying[0] if operation.arguments["dim"] in (1, -1) else scores
    return scores


def _scores(model: nn.Module, images: torch.Tensor, batch_size: int) -> tuple[torch.Tensor, float]:
    """In float64 on the host, with the share of the largest that rounding may add to a gap."""

    def run(batch: torch.Tensor) -> torch.Tensor:
        return held_tensors(model(batch.clone()))[0]

    parts = []
    with leaving_no_trace(model, calls_eval=True):
        for batch in images.split(batch_size):
            scores = run(batch)
            if not scores.isfinite().all():
                raise ValueError("The model's scores contain NaN or infinity.")
            # The bound is for one image, so the others in its batch must play no part.
            eps, alone = torch.finfo(scores.dtype).eps, torch.cat([run(batch[:1]), run(batch[-1:])])
            if scores.shape != (len(batch), alone.shape[1]) or (
                (scores[[0, -1]] - alone).abs().max() > math.sqrt(eps) * scores.abs().max()
            ):
                raise ValueError(
                    "The scores of an image depend on the others in its batch, as after a batch "
                    "norm without running statistics. For images on their own, set batch_size=1."
                )
            parts.append(scores.cpu().double())
    return torch.cat(parts), 4 * eps


def _gap_slopes(scores: Value, device: torch.device, chance: Chance | None) -> torch.Tensor:
    """For each pair of classes, a Lipschitz constant of the gap between their scores."""
    n_classes = scores.shape[1]
    if not scores.varies:
        return torch.zeros(n_classes, n_classes, dtype=torch.float64)
    propagation = Propagation([scores], device, chance)
    head = Block(scores.node, {}, device)
    for block in propagation.blocks_ending_at(scores.node):
        if not head.rules or n_classes * block.n_values <= _MOST_VALUES:
            head = block
    require_memory(
        8 * n_classes * (head.entry.size + 4 * n_classes),
        device,
        f"The distances between {n_classes:,} classes",
        "Divide the gaps between the scores by sqrt(2) * lipschitz_bound instead.",
    )
    with full_precision(device):
        rows = head.rows(scores.layout.view(torch.arange(scores.node.size))[0])
        products = (rows @ rows.T).cpu()
    lengths = products.diagonal() + products.diagonal()[:, None]
    # The margin covers the cancellation between rows that are nearly the same.
    distances = ((1 + 1e-12) * lengths - 2 * products).sqrt()
    bound = propagation.bound([(head.entry.whole, rows.any(dim=0).cpu().double())])
    return torch.where(distances > 0, distances * bound, 0)
