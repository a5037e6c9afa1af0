"""Finding the layers of a model, and the sizes that they run at, by one forward pass."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_map_only

from ._geometry import Geometry
from ._layers import LAYER_TYPES, check_weights, evaluating, filter_of, settings_of, why_unreadable
from ._settings import Settings


@dataclass(frozen=True)
class Use:
    """A layer at one input size, with the batch norm that follows it there if that is folded."""

    name: str
    layer: Any
    input_size: tuple[int, ...] | None
    settings: Settings
    batch_norm: Any = None

    def checked_filter(self) -> torch.Tensor:
        filter_ = filter_of(self.layer)
        check_weights(filter_, f"The weight of layer {self.name!r}")
        check_weights(self.gains(filter_), f"The batch norm after layer {self.name!r}")
        return filter_

    def geometry(self, filter_: torch.Tensor) -> Geometry:
        return self.settings.geometry(tuple(filter_.shape), self.input_size)

    def gains(self, filter_: torch.Tensor) -> torch.Tensor:
        """The factor of each weight, in float64, once the batch norm is folded into the layer."""
        if self.batch_norm is None:
            return filter_.new_ones((), dtype=torch.float64)
        gains = (self.batch_norm.running_var.double() + self.batch_norm.eps).rsqrt()
        if self.batch_norm.weight is not None:
            gains *= self.batch_norm.weight.detach()
        if self.settings.transposed:
            groups = self.settings.groups
            gains = gains.view(groups, -1).repeat_interleave(len(filter_) // groups, dim=0)
        return gains.view(*gains.shape, *[1] * (filter_.ndim - gains.ndim)).to(filter_.device)


class Trace(NamedTuple):
    """A convolution that did not run has one use, with no input size."""

    uses: list[Use]
    names: dict[nn.Module, str]
    unreadable: dict[nn.Module, str]


def trace(model: nn.Module, example: Any, fold_batchnorm: bool) -> Trace:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module; got {type(model).__name__}.")
    names = {module: name for name, module in model.named_modules()}
    for module, name in names.items():
        if isinstance(module, torch.jit.ScriptModule):
            raise TypeError("The layers of a TorchScript model cannot be read. Pass the original.")
        if any(map(is_lazy, [*module.parameters(recurse=False), *module.buffers(recurse=False)])):
            raise ValueError(
                f"Module {name!r} is lazy, and has no weights yet. Run the model once."
            )
    reasons = {module: why_unreadable(module) for module in names}
    layers = [module for module, reason in reasons.items() if reason is None]
    unreadable = {
        module: reason
        for module, reason in reasons.items()
        if reason and _owns_weights(module, names[module])
    }

    recorder = _Recorder(names)
    with ExitStack() as stack:
        stack.enter_context(_leaving_no_trace(model))
        for layer in layers:
            hook = layer.register_forward_hook(recorder.layer_ran, prepend=True, with_kwargs=True)
            stack.callback(hook.remove)
        for module in names:
            if fold_batchnorm and getattr(module, "running_var", None) is not None:
                hook = module.register_forward_pre_hook(recorder.batch_norm_runs, with_kwargs=True)
                stack.callback(hook.remove)
        example = tree_map_only(torch.Tensor, torch.clone, example)
        if isinstance(example, Mapping):
            model(**example)
        else:
            model(*example if isinstance(example, tuple) else [example])

    uses: dict[nn.Module, dict[Use, None]] = {layer: {} for layer in layers}
    for use in recorder.uses:
        uses[use.layer][use] = None
        unreadable.pop(use.batch_norm, None)
    for layer, found in uses.items():
        if not found:
            size = () if isinstance(layer, nn.Linear) else None
            found[Use(names[layer], layer, size, settings_of(layer))] = None
    return Trace([use for found in uses.values() for use in found], names, unreadable)


class _Recorder:
    def __init__(self, names: dict[nn.Module, str]) -> None:
        self.names = names
        self.uses: list[Use] = []
        # By the id of a layer's output: that tensor, its count of changes, and the layer's use.
        self.outputs: dict[int, tuple[ref[torch.Tensor], int, int]] = {}

    def layer_ran(self, layer: Any, args: Any, kwargs: Any, output: torch.Tensor) -> None:
        settings, size = settings_of(layer), ()
        if not settings.is_linear:
            n_axes = len(layer.kernel_size)
            size = tuple([*args, kwargs.get("input")][0].shape[-n_axes:])
            if settings.transposed:
                # The call may have asked for an output_size.
                geometry = replace(settings, output_padding=0).geometry(
                    filter_of(layer).shape, size
                )
                sides = zip(output.shape[-n_axes:], geometry.axes, strict=True)
                settings = replace(settings, output_padding=tuple(n - a.inputs for n, a in sides))
        # A batch norm scales axis 1, which holds the layer's channels only in this shape.
        if output.ndim == len(size) + 2:
            self.outputs[id(output)] = ref(output), output._version, len(self.uses)
        self.uses.append(Use(self.names[layer], layer, size, settings))

    def batch_norm_runs(self, batch_norm: nn.Module, args: Any, kwargs: Any) -> None:
        given = [*args, *kwargs.values()][0]
        if id(given) in self.outputs:
            output, version, place = self.outputs[id(given)]
            if given._version == version and output() is given:
                use = self.uses[place]
                if use.batch_norm is None:
                    self.uses[place] = replace(use, batch_norm=batch_norm)
                else:
                    self.uses.append(replace(use, batch_norm=batch_norm))


@contextmanager
def _leaving_no_trace(model: nn.Module) -> Iterator[None]:
    """Evaluation mode, with the buffers and the random generators put back afterwards."""
    cards = sorted({p.device.index for p in model.parameters() if p.is_cuda})
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    tables = [(module._buffers, module._buffers.copy()) for module in model.modules()]
    # Tensors made in inference mode do not count their changes.
    counting = torch.inference_mode(False)
    try:
        with evaluating(model), torch.random.fork_rng(cards), counting, torch.no_grad():
            yield
    finally:
        for table, before in tables:
            table.clear()
            table.update(before)
        for buffer, values in buffers:
            if not torch.equal(buffer, values):
                buffer.data = values


def _owns_weights(module: nn.Module, name: str) -> bool:
    """Whether a module has weights of its own, which torch may keep in `parametrizations`."""
    if "parametrizations" in name.split("."):
        return False
    has_parameters = next(module.parameters(recurse=False), None) is not None
    # Quantised layers hold theirs in packed form.
    has_weight = getattr(module, "weight", None) is not None
    return has_parameters or isinstance(module, LAYER_TYPES) or has_weight
