"""Putting the parametrization on a model's layers, and taking it off again."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.utils import parametrize

from .._sklearn.parameters import check_integer
from ..layers import Job, own_tensors, plan, warn_of_learned_scales
from ..operators import Chance
from ..recording import evaluating
from ._parametrization import SpectralNorm

Model = TypeVar("Model", bound=nn.Module)


def spectral_norm(
    model: Model,
    example: Any,
    max_norm: float | Mapping[str, float] = 1.0,
    *,
    n_power_iterations: int = 1,
    fold_batchnorm: bool = False,
    failure_probability: float | None = None,
    random_state: Any = None,
) -> Model:
    """Hold the true norm of a layer, or of each layer of a model, at `max_norm` in every step.

    Each weight gets a torch parametrization that scales it, up or down. In training mode the norm
    is an estimate, which each forward pass improves by power iteration on the layer as
    it really runs. In evaluation mode it is the certificate, which is computed again whenever the
    weights have changed, so the norm is then never above `max_norm`.

    Parameters
    ----------
    model : torch.nn.Module
        A layer or a model. It is changed in place, and keeps its parameter objects.
    example : tensor, tuple or dict
        The model's input, as for `project_model`. The norms are those at its size.
    max_norm : float or dict, default=1.0
        The norm of each layer, or norms by name for only those layers.
    n_power_iterations : int, default=1
        The steps in each forward pass. More follow a large learning rate more closely.
    fold_batchnorm : bool, default=False
        Where a layer's output goes straight into a batch norm, hold the norm of the two together,
        with the running statistics. The batch norm's weight is scaled, since in training it undoes
        any scaling of the layer.
    failure_probability : float, default=None
        In evaluation mode, scale by the tight, probabilistic bound: for given weights, some layer
        is above `max_norm` with at most this probability.
    random_state : int, RandomState instance or None, default=None
        The seed of the probabilistic bound.

    Returns
    -------
    model : torch.nn.Module
        The one that was given.

    Examples
    --------
    >>> import torch
    >>> from sklearn_convkernel import lipschitz_bound, spectral_norm
    >>> conv, example = torch.nn.Conv2d(3, 8, 3, padding=1), torch.zeros(1, 3, 16, 16)
    >>> conv = spectral_norm(conv, example, max_norm=2.0)
    >>> 1.99 < lipschitz_bound(conv, example) <= 2
    True
    """
    check_integer("n_power_iterations", n_power_iterations, 1)
    chance = Chance.of(failure_probability, random_state)
    jobs, by_tensor = plan(model, example, max_norm, fold_batchnorm), defaultdict(list)
    warn_of_learned_scales(jobs)
    for job in jobs:
        by_tensor[_scaled_tensor(job)].append(job)
    share = chance.failure_probability / len(by_tensor) if chance else None
    scalings = {
        tensor: SpectralNorm(
            its_jobs,
            tensor,
            int(n_power_iterations),
            share,
            int(chance.generator.integers(2**32)) if chance else 0,
        )
        for tensor, its_jobs in by_tensor.items()
    }
    # A tied weight stays tied: all its holders get the one parametrization.
    for module in list(model.modules()):
        for attribute, tensor in own_tensors(module).items():
            if tensor in scalings:
                # The check that `unsafe` skips would certify a model in evaluation mode.
                parametrize.register_parametrization(
                    module, attribute, scalings[tensor], unsafe=True
                )
    return model


def remove_spectral_norm(model: Model) -> Model:
    """Take `spectral_norm` off a layer or a model, and leave plain, certified weights.

    Parameters
    ----------
    model : torch.nn.Module
        It is changed in place, in whichever mode it is, and keeps its parameter objects.

    Returns
    -------
    model : torch.nn.Module
        The one that was given. It computes what it did in evaluation mode.

    Examples
    --------
    >>> import torch
    >>> from sklearn_convkernel import remove_spectral_norm, spectral_norm
    >>> layer = spectral_norm(torch.nn.Linear(4, 4), torch.zeros(1, 4))
    >>> sorted(remove_spectral_norm(layer).state_dict())
    ['bias', 'weight']
    """
    places = [
        (module, attribute)
        for module in model.modules()
        for attribute, chain in getattr(module, "parametrizations", {}).items()
        if any(isinstance(step, SpectralNorm) for step in chain)
    ]
    if not places:
        raise ValueError("This model has no layer with sklearn_convkernel's spectral_norm.")
    with evaluating(model), torch.no_grad():
        certified = [getattr(module, attribute) for module, attribute in places]
    for (module, attribute), values in zip(places, certified, strict=True):
        # torch deletes a property of the module's class, which deep copies share.
        shared = type(module)
        module.__class__ = type(shared.__name__, shared.__bases__, dict(vars(shared)))
        parametrize.remove_parametrizations(module, attribute, leave_parametrized=False)
        with torch.no_grad():
            getattr(module, attribute).copy_(values)
    return model


def _scaled_tensor(job: Job) -> torch.Tensor:
    norm = job.use.batch_norm
    if norm is None:
        return job.use.slot.tensor
    if "weight" not in own_tensors(norm):
        raise ValueError(
            f"The batch norm after layer {job.use.name!r} has no plain weight to scale, and in "
            "training it undoes any scaling of the layer. Build it with affine=True."
        )
    return norm.weight
