"""Finding the layers of a model, and the sizes that they run at, by one forward pass."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.nn.utils.parametrize import is_parametrized
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ._geometry import Geometry
from ._layers import (
    LAYER_TYPES,
    check_weights,
    filter_of,
    has_computed_weight,
    is_quantized,
    settings_of,
    why_unreadable,
)
from ._settings import LayerSettings
from ._snapshot import leaving_no_trace


@dataclass(frozen=True)
class Use:
    """A layer at one input size, with the batch norm that follows it there if that is folded."""

    name: str
    layer: Any
    input_size: tuple[int, ...] | None
    settings: LayerSettings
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
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("The layers of a TorchScript model cannot be read. Pass the original.")
    names = {module: name for name, module in model.named_modules()}
    for module, name in names.items():
        if any(map(is_lazy, [*module.parameters(recurse=False), *module.buffers(recurse=False)])):
            raise _lazy_error(name)
    reasons = {module: why_unreadable(module) for module in names}
    layers: list[Any] = [module for module, reason in reasons.items() if reason is None]

    recorder = _Recorder()
    with leaving_no_trace(model) as snapshot, ExitStack() as stack:
        for layer in layers:
            hook = layer.register_forward_hook(recorder.layer_ran, prepend=True, with_kwargs=True)
            stack.callback(hook.remove)
        if fold_batchnorm:
            for norm in filter(_is_batch_norm, names):
                hook = norm.register_forward_pre_hook(recorder.batch_norm_runs, with_kwargs=True)
                stack.callback(hook.remove)
                hook = norm.register_forward_hook(recorder.batch_norm_ran, prepend=True)
                stack.callback(hook.remove)
            stack.enter_context(recorder)
        recorder.note_readers(_run(model, example))

        for name, module in model.named_modules():
            if module not in names and _owns_weights(module, name):
                raise _lazy_error(name)
        for layer in layers:
            if not (has_computed_weight(layer) or snapshot.holds(layer.weight)):
                reasons[layer] = "the forward pass changes its weight"

    unreadable = {
        module: reason
        for module, reason in reasons.items()
        if reason and _owns_weights(module, names[module])
    }
    uses: dict[nn.Module, dict[Use, None]] = {layer: {} for layer in layers if not reasons[layer]}
    for call in recorder.calls:
        if call.layer in uses:
            is_used_bare = call.has_other_readers or not call.norms
            for norm in [None, *call.norms] if is_used_bare else call.norms:
                use = Use(names[call.layer], call.layer, call.input_size, call.settings, norm)
                uses[call.layer][use] = None
                unreadable.pop(use.batch_norm, None)
    for layer, found in uses.items():
        if not found:
            size = () if isinstance(layer, nn.Linear) else None
            found[Use(names[layer], layer, size, settings_of(layer))] = None
    return Trace([use for found in uses.values() for use in found], names, unreadable)


def _run(model: nn.Module, example: Any) -> Any:
    example = tree_map_only(torch.Tensor, torch.clone, example)
    try:
        if isinstance(example, Mapping):
            return model(**example)
        return model(*example if isinstance(example, tuple) else [example])
    except Exception as error:
        error.add_note(
            "The model failed on `example`. That is its input, such as torch.zeros(1, 3, 32, 32), "
            "a tuple of its arguments or a dict of them; not a shape, nor a NumPy array."
        )
        raise


@dataclass
class _Call:
    """A run of a layer, and what became of its output, which had `version` changes by then."""

    layer: nn.Module
    input_size: tuple[int, ...]
    settings: LayerSettings
    output: ref[torch.Tensor]
    version: int
    norms: list[Any] = field(default_factory=list)
    has_other_readers: bool = False


class _Recorder(TorchFunctionMode):
    """Hooks for the layers and the batch norms. As a mode, it sees what else reads an output."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_Call] = []
        self.by_output_id: dict[int, _Call] = {}
        self.being_normalised: _Call | None = None

    def layer_ran(self, layer: Any, args: Any, kwargs: Any, output: torch.Tensor) -> torch.Tensor:
        settings, size = settings_of(layer), ()
        if not settings.is_linear:
            n_axes = len(layer.kernel_size)
            size = tuple([*args, kwargs.get("input")][0].shape[-n_axes:])
            if settings.transposed:
                # The call may have asked for an output_size.
                axes = size, settings.stride, settings.dilation, layer.kernel_size, settings.padding
                extra = (
                    side - ((n - 1) * stride + dilation * (taps - 1) + 1 - 2 * padding)
                    for side, n, stride, dilation, taps, padding in zip(
                        output.shape[-n_axes:], *axes, strict=True
                    )
                )
                settings = replace(settings, output_padding=tuple(extra))
        if output.is_inference():
            # Tensors made in inference mode do not count their changes.
            with torch.inference_mode(False):
                output = output.clone()
        self.calls.append(_Call(layer, size, settings, ref(output), output._version))
        self.by_output_id[id(output)] = self.calls[-1]
        return output

    def batch_norm_runs(self, norm: Any, args: Any, kwargs: Any) -> None:
        given = [*args, *kwargs.values()][0]
        call = self._call_that_gave(given)
        # A batch norm scales axis 1, which holds the layer's channels only in this shape.
        if (
            call
            and given._version == call.version
            and given.ndim == len(call.input_size) + 2
            and norm.running_var.shape == given.shape[1:2]
        ):
            call.norms.append(norm)
            self.being_normalised = call

    def batch_norm_ran(self, *hook_arguments: Any) -> None:
        self.being_normalised = None

    def note_readers(self, values: Any, unless_it_is: Any = None) -> None:
        for value in tree_leaves(values):
            call = self._call_that_gave(value)
            if call and call is not self.being_normalised and value is not unless_it_is:
                call.has_other_readers = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        # Asking for a shape reads no values, and nor does getting the same tensor back.
        if func is torch.Tensor.__setitem__ or any(map(torch.is_tensor, tree_leaves(result))):
            self.note_readers((args, kwargs), unless_it_is=result)
        return result

    def _call_that_gave(self, value: Any) -> _Call | None:
        call = self.by_output_id.get(id(value))
        return call if call and call.output() is value else None


def _lazy_error(name: str) -> ValueError:
    return ValueError(f"Module {name!r} is lazy, and has no weights yet. Run the model once.")


def _is_batch_norm(module: nn.Module) -> bool:
    """Goes by the parts, since frozen batch norms are of no one class."""
    return (
        torch.is_tensor(getattr(module, "running_var", None))
        and all(hasattr(module, part) for part in ("eps", "weight"))
        and not isinstance(module, torch.jit.ScriptModule)
    )


def _owns_weights(module: nn.Module, name: str) -> bool:
    """Whether a module has weights of its own, which torch may keep in `parametrizations`."""
    if "parametrizations" in name.split("."):
        return False
    has_parameters = next(module.parameters(recurse=False), None) is not None
    if has_parameters or is_parametrized(module) or isinstance(module, LAYER_TYPES):
        return True
    # A compiled wrapper shows the attributes of its module.
    has_weight = getattr(module, "weight", None) is not None and not hasattr(module, "_orig_mod")
    return has_weight or is_quantized(module)
