"""Deciding which cap each layer of a model gets, and naming what gets none."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from .._sklearn.parameters import check_choice, check_number
from ._layers import has_computed_weight, parametrized_error
from ._stored import Slot
from ._trace import Use, trace


class Job(NamedTuple):
    use: Use
    max_norm: float


def plan(model: nn.Module, example: Any, max_norm: Any, fold_batchnorm: bool) -> list[Job]:
    """A job for each use of each layer to cap. The warning points at its caller's caller."""
    check_choice("fold_batchnorm", fold_batchnorm, (True, False))
    by_name = isinstance(max_norm, Mapping)
    for value in max_norm.values() if by_name else [max_norm]:
        check_number("max_norm", value)
    uses, names, omitted = trace(model, example, fold_batchnorm)
    if by_name:
        modules = dict(model.named_modules(remove_duplicate=False))
        chosen = {
            name: [use for use in uses if use.name == name or use.module is modules.get(name)]
            for name in max_norm
        }
        if unknown := [n for n, found in chosen.items() if not found or any(map(_why_not, found))]:
            raise ValueError(
                f"max_norm names {unknown}, which are no layers that can be capped. "
                "analyze_model lists the layers, and the reasons for skipping the others. A "
                "weight that the forward pass computes or changes cannot be capped."
            )
        return [_job(use, max_norm[name]) for name, found in chosen.items() for use in found]

    jobs = [_job(use, max_norm) for use in uses if not _why_not(use)]
    capped = {job.use.slot.tensor: job.use.name for job in jobs}
    left = {use.name: reason for use in uses if (reason := _why_not(use))}
    for module, (reason, defeats_cap) in omitted.items():
        if defeats_cap:
            tied = [capped[p] for p in module.parameters(recurse=False) if p in capped]
            is_tied = tied and all(job.use.module is not module for job in jobs)
            remark = f"; it is tied to {tied[0]!r}, and changes with it" if is_tied else ""
            left.setdefault(names[module], reason + remark)
    listed = ", ".join(f"{name!r} ({reason})" for name, reason in left.items())
    if not jobs:
        raise ValueError(f"The model has no layer that can be capped. {listed}".strip())
    if left:
        warnings.warn(
            f"These modules are not capped: {listed}. To say that this is meant, give "
            "max_norm as a dict of the layers to cap.",
            stacklevel=3,
        )
    return jobs


def refuse_learned_scales(jobs: list[Job]) -> None:
    """For a cap that is to last through training."""
    if names := sorted({job.use.name for job in jobs if job.use.fold.has_learned_gains}):
        raise ValueError(
            f"Layers {names} scale their output by a parameter, so training could take them above "
            "max_norm. Set its requires_grad to False, or leave them out of a dict as max_norm."
        )


def _job(use: Use, max_norm: float) -> Job:
    use.checked_filter()
    return Job(use, float(max_norm) / use.padding_gain)


def _why_not(use: Use) -> str | None:
    """Why writing to a stored tensor would not cap a layer. Raises if the user can undo that."""
    if isinstance(use.weight, Slot):
        is_trained = isinstance(use.slot.tensor, nn.Parameter)
        return None if is_trained or use.slot.attribute == "weight" else "its filter is fixed"
    attribute = use.name.rpartition(".")[2]
    if has_computed_weight(use.module) or is_parametrized(use.module, attribute):
        way_out = ", or leave the layer out by giving max_norm as a dict of the others"
        raise parametrized_error(f"layer {use.name!r}", way_out)
    return "the forward pass computes or changes its weight"
