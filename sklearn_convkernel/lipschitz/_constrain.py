"""Constraining a whole model, with its sums and concatenations, to one Lipschitz bound."""

import math
import warnings
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from .._sklearn.parameters import check_number
from ..layers import Job, Slot, Use, own_tensors, trace
from ..recording import Call, held_tensors, leaving_no_trace, number
from ._bound import lipschitz_bound
from ._fixed_graph import fixed_graph
from ._formula import Formula
from ._fresh import branch_gains, clear_bias, is_fresh, pass_the_signal
from ._output_scale import TIGHTNESS, OutputScale
from ._parametrization import SpectralNorm
from ._spectral_norm import by_scaled_tensor, register, use_running_statistics

Model = TypeVar("Model", bound=nn.Module)


def constrain_lipschitz(model: Model, example: Any, bound: float = 1.0) -> Model:
    """Hold a whole model under a Lipschitz bound, in place. Then make its optimizer, and train it.

    Each layer gets a learned gain, and the outputs are scaled down by the bound that those gains
    give, so training itself shares the bound out among the layers and the skip connections. In
    evaluation mode the model is certified for the size that it is called with, whenever its weights
    have changed.

    A trained model keeps its function, times the one factor that the bound asks for. Layers that
    have never been trained get new weights, which pass a signal on. Batch norms use their running
    statistics from now on, in training too.

    Parameters
    ----------
    model : torch.nn.Module
        Any that `lipschitz_bound` accepts. Another is refused before anything is changed.
    example : tensor, tuple or dict
        The model's input, as for `lipschitz_bound`.
    bound : float, default=1.0

    Returns
    -------
    model : torch.nn.Module
        The one that was given. `remove_spectral_norm` takes the constraint off.

    Examples
    --------
    >>> import torch
    >>> from sklearn_convkernel import constrain_lipschitz, lipschitz_bound
    >>> class Residual(torch.nn.Sequential):
    ...     def forward(self, x):
    ...         return x + super().forward(x)
    >>> model = Residual(torch.nn.Conv2d(3, 3, 3, padding=1), torch.nn.ReLU())
    >>> example = torch.zeros(1, 3, 16, 16)
    >>> 0.99 < lipschitz_bound(constrain_lipschitz(model, example), example) <= 1
    True
    """
    check_number("bound", bound)
    call = Call.of(example)
    mixes_images = _mixes_images(model, call, lipschitz_bound(model, call))
    _check_can_be_scaled(model, call)
    uses = _trained_layers(model, call)
    gains = branch_gains(fixed_graph(model, call))
    fresh = {use: gains.get(use.batch_norm or use.module, 1) for use in uses if is_fresh(use)}
    for use in {use.slot.tensor: use for use in uses if use in fresh}.values():
        clear_bias(use)
        if use.slot.part is None and not use.is_linear:
            pass_the_signal(use, fresh[use])

    scalings = {}
    for tensor, jobs in by_scaled_tensor([Job(use, 1.0) for use in uses]).items():
        scalings[tensor] = SpectralNorm(jobs, tensor)
        scalings[tensor].learn_gain(tensor, abs(fresh.get(jobs[0].use, 0)) or None)
    register(model, call, scalings)
    for module in model.modules():
        if getattr(module, "running_var", None) is not None:
            module.register_forward_pre_hook(use_running_statistics)

    formula, like = Formula(model, fixed_graph(model, call)), held_tensors(call)[0]
    tightness = 1.0
    if not fresh or len(fresh) < len(uses):
        # The certificate takes some layers together, so a trained model may be under the formula.
        log = float(formula.log_bound(model, like.device).detach())
        tightness = min(1, math.exp(math.log(lipschitz_bound(model, call) or 1) - log))
    model.register_buffer(TIGHTNESS, torch.tensor(tightness, device=like.device))
    scale = OutputScale(formula, float(bound), call, mixes_images)
    model.register_forward_hook(scale, with_kwargs=True)
    return model


def _trained_layers(model: nn.Module, call: Call) -> list[Use]:
    """Each with any batch norm that has a weight. The formula counts their other scalings."""
    uses = [
        use for use in trace(model, call, fold_batchnorm=True).uses if use.input_size is not None
    ]
    if computed := sorted(
        {
            use.name
            for use in uses
            if not isinstance(use.weight, Slot)
            and any(at.requires_grad for at in use.module.parameters())
        }
    ):
        warnings.warn(
            f"The weights of {computed} are computed, so training counts their norms as they are "
            "now. Evaluation mode is still certified, and loses what they have gained.",
            stacklevel=3,
        )
    plain = []
    for use in uses:
        if isinstance(use.weight, Slot) and isinstance(use.slot.tensor, nn.Parameter):
            fold = use.fold._replace(own_gains=number(1))
            if use.batch_norm is not None and "weight" not in own_tensors(use.batch_norm):
                fold = fold._replace(batch_norm=None, norm_gains=number(1))
            plain.append(replace(use, fold=fold, padding_gain=1.0))
    return plain


def _check_can_be_scaled(model: nn.Module, call: Call) -> None:
    if any(isinstance(module, SpectralNorm) for module in model.modules()):
        raise ValueError("This model is constrained already. Call remove_spectral_norm first.")
    with leaving_no_trace(model, calls_eval=True):
        output = tree_map_only(torch.Tensor, torch.clone, call).on(model)
    if len(held_tensors(output)) > sum(map(torch.is_tensor, tree_leaves(output))):
        raise TypeError(
            f"The model returns a tensor inside a {type(output).__name__}, where it cannot be "
            "scaled. Wrap the model in one that returns tensors, in tuples, lists or dicts."
        )


def _mixes_images(model: nn.Module, call: Call, bound: float) -> bool:
    """Whether the bound depends on the number of images."""
    doubled = tree_map_only(torch.Tensor, lambda at: torch.cat([at, at]) if at.ndim else at, call)
    try:
        return not math.isclose(lipschitz_bound(model, doubled), bound, rel_tol=1e-6)
    except (RuntimeError, ValueError, AssertionError):  # The first axis is no batch.
        return True
