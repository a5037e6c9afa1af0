"""Capping every layer of a model, once or during training."""

import copy
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from .._runtime.device import resolve_device
from .._runtime.progress import Verbose, progress
from .._sklearn.parameters import check_choice, check_integer, check_verbose
from ..operators import HEADROOM, Cap, Chance, least_margin, upper_bounds
from ..recording import Layout
from ._layers import parametrized_error
from ._plan import Job, plan, refuse_learned_scales
from ._stored import own_tensors


def project_model(
    model: nn.Module,
    example: Any,
    max_norm: float | Mapping[str, float] = 1.0,
    *,
    fold_batchnorm: bool = False,
    method: str = "extrapolated",
    inplace: bool = False,
    failure_probability: float | None = None,
    random_state: Any = None,
    device: str = "auto",
    verbose: Verbose = "auto",
) -> nn.Module:
    """Cap the norm of each convolution and Linear layer of a model.

    Each cap holds at the input sizes that `example` gives the layer, or at every size if the layer
    did not run. Padding that comes just before a convolution is part of it. No weight is written
    until all are capped. A parametrized weight is an error, and a warning names any other module
    whose weight matrices are not capped.

    Parameters
    ----------
    model : torch.nn.Module
    example : tensor, tuple or dict
        The model's input, a tuple of its arguments, or a dict of its keyword arguments. An input
        that is itself a tuple or a dict goes in a tuple of one.
    max_norm : float or dict, default=1.0
        The cap of each layer, or caps by name for only those layers.
    fold_batchnorm : bool, default=False
        Where a layer's output goes straight into a batch norm, cap the two together, with the
        running statistics. Only the layer's weight changes. If the output also goes elsewhere, the
        layer alone meets the cap too.
    method : {"extrapolated", "alternating", "nearest"}, default="extrapolated"
        As for `SpectralNormProjector`.
    inplace : bool, default=False
        Change `model` itself, not a copy.
    failure_probability : float, default=None
        Cap by the tight, probabilistic bound: some layer is above its cap with at most this
        probability. None caps by the certificate, which always holds.
    random_state : int, RandomState instance or None, default=None
        The seed of the probabilistic bound.
    device : str, default="auto"
        Where the projections are computed. The model stays where it is.
    verbose : bool or "auto", default="auto"
        Show a progress bar. "auto" does so for long work in a terminal or a notebook.

    Returns
    -------
    model : torch.nn.Module

    Examples
    --------
    >>> import torch
    >>> from sklearn_convkernel import analyze_model, project_model
    >>> model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.Conv2d(8, 8, 3, stride=2))
    >>> example = torch.zeros(1, 3, 16, 16)
    >>> capped = project_model(model, example, max_norm=0.5)
    >>> [row.upper <= 0.5 for row in analyze_model(capped, example)]
    [True, True]
    """
    check_choice("inplace", inplace, (True, False))
    check_verbose(verbose)
    where = resolve_device(device)
    cap = Cap(1.0, method, chance=Chance.of(failure_probability, random_state))
    jobs = plan(model, example, max_norm, fold_batchnorm)
    if not inplace:
        # Tensors that a module has computed and kept, such as pruned weights, refuse a deep copy.
        kept = tree_leaves([vars(module) for module in model.modules()])
        computed = {id(t): t.detach() for t in kept if torch.is_tensor(t) and not t.is_leaf}
        model, jobs = copy.deepcopy((model, jobs), computed)
    _project(jobs, cap, where, verbose)
    return model


def cap_during_training(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    example: Any,
    max_norm: float | Mapping[str, float] = 1.0,
    *,
    every: int = 100,
    fold_batchnorm: bool = False,
    failure_probability: float | None = None,
    random_state: Any = None,
    device: str = "auto",
) -> "CapHandle":
    """Cap the layers of a model in place: now, and after each `every` steps of an optimizer.

    The caps hold just after each projection, so call `project()` on the handle before you
    evaluate or save the model. `spectral_norm` constrains every step.

    Parameters
    ----------
    model : torch.nn.Module
    optimizer : torch.optim.Optimizer
        The one that trains `model`.
    example : tensor, tuple or dict
        The model's input, as for `project_model`. The caps hold at its size.
    max_norm : float or dict, default=1.0
        The cap of each layer, or caps by name for only those layers.
    every : int, default=100
        The optimizer's steps between two projections.
    fold_batchnorm : bool, default=False
        Where a layer's output goes straight into a batch norm, cap the two together, with the
        running statistics. The batch norm's weight is scaled down, if it has one, since in training
        it undoes any scaling of the layer.
    failure_probability : float, default=None
        Cap by the tight, probabilistic bound: some layer is above its cap with at most this
        probability. None caps by the certificate, which always holds.
    random_state : int, RandomState instance or None, default=None
        The seed of the probabilistic bound.
    device : str, default="auto"
        Where the projections are computed. The model stays where it is.

    Returns
    -------
    handle : CapHandle
        `handle.project()` caps the layers at once, and `handle.remove()` ends the capping.

    Examples
    --------
    >>> import torch
    >>> from sklearn_convkernel import cap_during_training, spectral_norm_bound
    >>> conv, images = torch.nn.Conv2d(3, 8, 3), torch.ones(4, 3, 16, 16)
    >>> optimizer = torch.optim.SGD(conv.parameters(), lr=0.1)
    >>> handle = cap_during_training(conv, optimizer, images, max_norm=2.0, every=5)
    >>> for step in range(10):
    ...     conv(images).mean().backward()
    ...     optimizer.step()
    >>> handle.remove()
    >>> bool(spectral_norm_bound(conv, 16) <= 2)
    True
    """
    check_integer("every", every, 1)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"optimizer must be a torch optimizer; got {type(optimizer).__name__}.")
    cap = Cap(1.0, chance=Chance.of(failure_probability, random_state))
    jobs = plan(model, example, max_norm, fold_batchnorm)
    trained = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    if trained.isdisjoint(model.parameters()):
        raise ValueError(
            "The optimizer holds none of the model's parameters. Make it from this model's: "
            "project_model returns a copy, unless inplace=True."
        )
    refuse_learned_scales(jobs)
    return CapHandle(jobs, cap, optimizer, every, device)


class CapHandle:
    """The capping that `cap_during_training` has started. Only that function makes one.

    Examples
    --------
    >>> import torch
    >>> from sklearn_convkernel import cap_during_training, spectral_norm_bound
    >>> conv = torch.nn.Conv2d(3, 8, 3)
    >>> optimizer = torch.optim.SGD(conv.parameters())
    >>> handle = cap_during_training(conv, optimizer, torch.zeros(1, 3, 16, 16), max_norm=1.0)
    >>> conv.weight.data *= 10
    >>> handle.project()
    >>> bool(spectral_norm_bound(conv, 16) <= 1)
    True
    >>> handle.remove()
    """

    def __init__(
        self, jobs: list[Job], cap: Cap, optimizer: torch.optim.Optimizer, every: int, device: str
    ) -> None:
        self._jobs, self._cap = jobs, cap
        self._every, self._device, self._n_steps = every, device, 0
        self.project()
        self._hook = optimizer.register_step_post_hook(self._after_step)

    def project(self) -> None:
        """Cap the layers now."""
        device, by_layer, by_norm = resolve_device(self._device), list[Job](), list[Job]()
        for use, max_norm in self._jobs:
            has_weight = use.batch_norm is not None and "weight" in own_tensors(use.batch_norm)
            (by_norm if has_weight else by_layer).append(Job(use.refreshed(), max_norm))
            use.checked_filter()
        _project(by_layer, self._cap, device, verbose=False)
        for job in by_norm:
            _shrink_batch_norm(job, self._cap, device)

    def remove(self) -> None:
        """Stop capping. The weights stay as they are."""
        self._hook.remove()

    def _after_step(self, *hook_arguments: Any) -> None:
        self._n_steps += 1
        if self._n_steps % self._every == 0:
            self.project()


@torch.no_grad()
def _project(jobs: list[Job], cap: Cap, device: torch.device, verbose: Verbose) -> None:
    # A tie may be two Parameters over the same memory, such as a weight and its transpose.
    by_memory = defaultdict(list)
    for job in jobs:
        if job.use.slot.attribute not in own_tensors(job.use.module):
            raise parametrized_error(f"layer {job.use.name!r}")
        weight = job.use.checked_filter()
        by_memory[weight.device, weight.untyped_storage().data_ptr()].append(job)
    results = [
        result
        for shared in progress(by_memory.values(), "Capping layers", verbose)
        for result in _meet_all(shared, cap, device)
    ]
    for weight, result in results:
        # A needless write would spoil a backward pass that is still to come.
        if not torch.equal(weight, result):
            weight.copy_(result)


def _meet_all(
    jobs: list[Job], cap: Cap, device: torch.device
) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Cap one weight for all its layers and input sizes: each view of it, with its new values."""
    weights = [job.use.checked_filter() for job in jobs]
    layouts = list(map(Layout.of, weights))
    memory = weights[0].new_empty(max(layout.end for layout in layouts))
    drafts = [layout.view(memory).copy_(w) for layout, w in zip(layouts, weights, strict=True)]
    n_met, n_tried = 0, 0
    while n_met < len(jobs):
        (use, max_norm), draft = jobs[n_tried % len(jobs)], drafts[n_tried % len(jobs)]
        # Meeting one cap can break another. Rescaling, from the second pass on, must end that.
        own = replace(cap, max_norm=max_norm, max_iter=cap.max_iter if n_tried < len(jobs) else 0)
        weight = draft.to(device)
        [capped] = own.apply(weight[None], use.geometry, use.gains(weight)).filters
        n_met = n_met + 1 if torch.equal(capped, weight) else 1
        draft.copy_(capped)
        n_tried += 1
    return list(zip(weights, drafts, strict=True))


@torch.no_grad()
def _shrink_batch_norm(job: Job, cap: Cap, device: torch.device) -> None:
    """Meet a folded cap through the batch norm's weight, which training mode cannot undo."""
    weight = job.use.batch_norm.weight
    margin = least_margin(weight.dtype, cap.chance)
    while True:
        use = job.use.refreshed()
        filter_ = use.checked_filter().to(device)
        folded = filter_.double() * use.gains(filter_)
        bound = float(upper_bounds(folded, use.geometry, cap.chance, HEADROOM).max())
        if bound <= job.max_norm:
            return
        weight *= job.max_norm / bound * max(0, 1 - margin)
        margin *= 2
