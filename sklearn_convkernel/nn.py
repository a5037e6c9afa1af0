"""An activation and a loss for classifiers whose Lipschitz bound is to certify them."""

import math
from typing import Any

import torch
from torch.nn import functional

from ._sklearn.parameters import check_number

__all__ = ["MaxMin", "margin_loss"]


class MaxMin(torch.nn.Module):
    """Sorts each pair of channels, one from either half. Unlike a ReLU, it keeps lengths.

    Parameters
    ----------
    dim : int, default=1
        The axis of the channels, whose number must be even.

    Examples
    --------
    >>> import torch
    >>> from sklearn_convkernel.nn import MaxMin
    >>> MaxMin()(torch.tensor([[1.0, 5.0, 2.0, 4.0]]))
    tensor([[2., 5., 1., 4.]])
    """

    def __init__(self, dim: int = 1) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.shape[self.dim] % 2:
            raise ValueError(
                f"MaxMin needs an even number of channels, and axis {self.dim} of "
                f"{tuple(x.shape)} is odd. Widen the layer before it, or set dim."
            )
        return _SortPairs.apply(x, self.dim)


class _SortPairs(torch.autograd.Function):
    """torch's own gradients of a maximum and a minimum take several times as long."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: torch.Tensor, dim: int) -> torch.Tensor:
        first, second = x.chunk(2, dim)
        return torch.cat([torch.maximum(first, second), torch.minimum(first, second)], dim)

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: torch.Tensor) -> None:
        context.save_for_backward(inputs[0])
        context.dim = inputs[1]

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        first, second = context.saved_tensors[0].detach().chunk(2, context.dim)
        larger, smaller = gradients[0].chunk(2, context.dim)
        moved = torch.ops.aten.threshold_backward(smaller - larger, second - first, 0)
        return torch.cat([larger + moved, smaller - moved], context.dim), None


def margin_loss(
    scores: torch.Tensor, labels: torch.Tensor, radius: float = 0.5, temperature: float = 0.25
) -> torch.Tensor:
    """The cross-entropy of scores that must first clear the gap which certifies a radius.

    Parameters
    ----------
    scores : tensor of shape (n_images, n_classes)
        From a model with a Lipschitz bound of 1. Divide those of another by its bound.
    labels : integer tensor of shape (n_images,)
    radius : float, default=0.5
        The radius to aim at. A few times the one to be certified does best.
    temperature : float, default=0.25
        In the unit of the scores. A lower one favours accuracy, and a higher one large radii.

    Returns
    -------
    loss : tensor of shape ()

    Examples
    --------
    >>> import torch
    >>> from sklearn_convkernel.nn import margin_loss
    >>> margin_loss(torch.tensor([[2**0.5, 0.0]]), torch.tensor([0]), radius=1, temperature=1)
    tensor(0.6931)
    """
    check_number("radius", radius, allow_zero=True)
    check_number("temperature", temperature)
    margins = math.sqrt(2) * radius * functional.one_hot(labels, scores.shape[1])
    return temperature * functional.cross_entropy((scores - margins) / temperature, labels)
