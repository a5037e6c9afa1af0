"""The Lipschitz bound of a whole model."""

from typing import Any

import torch
from torch import nn

from .._runtime.device import resolve_device
from ..operators import Chance
from ._fixed_graph import fixed_graph
from ._propagation import Propagation


def lipschitz_bound(
    model: nn.Module,
    example: Any,
    *,
    failure_probability: float | None = None,
    random_state: Any = None,
    device: str = "auto",
) -> float:
    """An upper bound L with `|model(x) - model(y)| <= L |x - y|`, in Euclidean norms.

    It holds in evaluation mode, for all x and y of the shape of `example`, and in exact arithmetic.
    It is built from the operations that the model really runs. One that has no known or no finite
    bound is an error that names it, and so is a branch on the input's values. The model is left as
    it was.

    Parameters
    ----------
    model : torch.nn.Module
    example : tensor, tuple or dict
        The model's input, as for `analyze_model`. A batch of one is fastest, and is enough unless
        the model mixes the images of a batch. All its floating-point tensors vary together. Its
        other values, such as labels, stay as they are.
    failure_probability : float, default=None
        Give a tighter, probabilistic bound, which is wrong with at most this probability. None
        gives the certificate, which always holds.
    random_state : int, RandomState instance or None, default=None
        The seed of the probabilistic bound.
    device : str, default="auto"
        Where the layers' norms are computed. The forward pass runs where the model is.

    Returns
    -------
    bound : float
        For a model with several outputs, it bounds all of them together.

    Examples
    --------
    >>> import torch
    >>> from sklearn_convkernel import lipschitz_bound
    >>> model = torch.nn.Sequential(torch.nn.AvgPool2d(2), torch.nn.Hardswish())
    >>> lipschitz_bound(model, torch.zeros(1, 3, 8, 8))
    0.75
    """
    where, chance = resolve_device(device), Chance.of(failure_probability, random_state)
    with torch.inference_mode(False), torch.no_grad():
        outputs = [value for value in fixed_graph(model, example).outputs if value.varies]
        one = torch.ones((), dtype=torch.float64)
        return Propagation(outputs, where, chance).bound([(value, one) for value in outputs])
