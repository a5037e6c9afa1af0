"""Putting the parametrization on a model's layers, and taking it off again."""

import warnings
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.utils import parametrize

from .._sklearn.parameters import check_integer
from ..layers import Job, own_tensors, plan, refuse_learned_scales, trace
from ..operators import Chance
from ..recording import evaluating
from ._fresh import clear_bias, is_fresh
from ._output_scale import OutputScale
from ._parametrization import SpectralNorm
from ._sizes import SizeWatch

Model = TypeVar("Model", bound=nn.Module)


def spectral_norm(
    model: Model,
    example: Any,
    max_norm: float | Mapping[str, float] = 1.0,
    *,
    n_power_iterations: int = 1,
    fold_batchnorm: bool | None = None,
    failure_probability: float | None = None,
    random_state: Any = None,
) -> Model:
    """Hold the true norm of a layer, or of each layer of a model, at `max_norm` in every step.

    Each weight gets a torch parametrization that scales it, up or down. In training mode the norm
    is an estimate within about 1%, which follows each frequency from pass to pass. In evaluation
    mode it is the certificate, which is computed again whenever the weights have changed, so the
    norm is then never above `max_norm`. Layers that are still as torch drew them lose their biases,
    which would drown the signal.

    Parameters
    ----------
    model : torch.nn.Module
        A layer or a model. It is changed in place, and keeps its parameter objects.
    example : tensor, tuple or dict
        The model's input, as for `project_model`. The caps hold at its size, and at any other
        that the model is called with.
    max_norm : float or dict, default=1.0
        The norm of each layer, or norms by name for only those layers.
    n_power_iterations : int, default=1
        The runs of the estimate in each forward pass, each until it has converged.
    fold_batchnorm : bool, default=None
        Where a layer's output goes straight into a batch norm, hold the norm of the two together.
        The batch norm's weight is scaled, and it uses its running statistics in training too, since
        a batch's own would undo the cap. None is False, with a warning if there is such a pair.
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
    jobs = plan(model, example, max_norm, False if fold_batchnorm is None else fold_batchnorm)
    refuse_learned_scales(jobs)
    if fold_batchnorm is None:
        _warn_of_batch_norms(model, example, jobs)
    by_tensor = by_scaled_tensor(jobs)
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
    for use in (job.use for job in jobs if is_fresh(job.use)):
        clear_bias(use)
    register(model, example, scalings)
    for norm in {job.use.batch_norm for job in jobs} - {None}:
        norm.register_forward_pre_hook(use_running_statistics)
    return model


def by_scaled_tensor(jobs: list[Job]) -> dict[torch.Tensor, list[Job]]:
    by_tensor = defaultdict(list)
    for job in jobs:
        by_tensor[_scaled_tensor(job)].append(job)
    return by_tensor


def register(model: nn.Module, example: Any, scalings: dict[torch.Tensor, SpectralNorm]) -> None:
    # A tied weight stays tied: all its holders get the one parametrization.
    for module in list(model.modules()):
        for attribute, tensor in own_tensors(module).items():
            if tensor in scalings:
                # The check that `unsafe` skips would certify a model in evaluation mode.
                parametrize.register_parametrization(
                    module, attribute, scalings[tensor], unsafe=True
                )
    # A matrix has one norm at every size.
    sized = {
        tensor: at
        for tensor, at in scalings.items()
        if any(own.job.use.input_size for own in at.constraints)
    }
    if sized:
        model.register_forward_pre_hook(SizeWatch(example, sized), with_kwargs=True)


def remove_spectral_norm(model: Model) -> Model:
    """Take `spectral_norm` or `constrain_lipschitz` off, and leave plain, certified weights.

    They are certified for the example's size, and for the latest size that has run in evaluation
    mode. The factor of `constrain_lipschitz` goes into the last layer. A model that ends otherwise,
    as in a sum, keeps it as the buffer `lipschitz_scale`, with a hook that applies it.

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
    scales = [
        (module, hook, hook.final_factor(module))
        for module in model.modules()
        for hook in [*module._forward_hooks.values()]
        if isinstance(hook, OutputScale)
    ]
    if not (places or scales):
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
    for module in model.modules():
        for hooks in module._forward_pre_hooks, module._forward_hooks:
            for key, hook in list(hooks.items()):
                if isinstance(hook, SizeWatch | OutputScale) or hook is use_running_statistics:
                    del hooks[key]
    for module, scale, factor in scales:
        scale.leave(module, factor)
    return model


def use_running_statistics(batch_norm: nn.Module, args: Any) -> None:
    """Dividing by a batch's own deviation has no useful bound."""
    batch_norm.training = False


def _warn_of_batch_norms(model: nn.Module, example: Any, jobs: list[Job]) -> None:
    if not any(hasattr(module, "running_var") for module in model.modules()):
        return
    capped, uses = {job.use.name for job in jobs}, trace(model, example, True).uses
    if names := sorted({use.name for use in uses if use.batch_norm is not None} & capped):
        warnings.warn(
            f"A batch norm follows layers {names}, and undoes their caps. Set fold_batchnorm=True "
            "to cap each pair together, or False if the layers alone are meant.",
            stacklevel=3,
        )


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
