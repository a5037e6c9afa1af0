"""Recording a forward pass at the level of torch's dispatcher, below modules and functions."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from .._runtime.memory import HOST
from ._aliasing import MAYBE_COPIES
from ._graph import Graph, Layout, Node, Operation, Value
from ._snapshot import same_values

_UNINITIALISED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_READS_NO_SELF = _UNINITIALISED | {
    *("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"),
    *("rand_like", "randn_like", "randint_like", "normal", "uniform"),
    *("copy", "fill", "zero", "is_same_size", "_has_compatible_shallow_copy_type"),
}
# These hand values to Python without a call of the dispatcher.
_ESCAPES = {
    *("numpy", "tolist", "__array__", "__dlpack__", "apply_", "map_", "map2_"),
    *("__float__", "__int__", "__index__"),
}
# So do these, for the tensors in a list.
_CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "new_tensor"}
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


class Call(NamedTuple):
    """A model's arguments."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, example: Any) -> "Call":
        if isinstance(example, Call):
            return example
        if isinstance(example, Mapping):
            return cls((), dict(example))
        return cls(tuple(example) if isinstance(example, tuple) else (example,), {})

    def on(self, model: nn.Module) -> Any:
        return model(*self.args, **self.kwargs)


@cache
def check_recorder() -> None:
    """The recorder leans on private names of torch, under which it might come to miss things."""

    class Probe(nn.Module):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            (y := x.clone())[0].mul_(len(x.tolist()))
            return y.relu()

    graph = record(Probe(), torch.ones(2, device=HOST), torch.is_floating_point)
    if [at.name for at in graph.operations if at.varying] != [
        "clone",
        "mul",
        "relu",
    ] or not graph.escapes:
        raise RuntimeError(
            f"Under torch {torch.__version__}, sklearn-convkernel cannot see all that a model "
            "does, so its bounds could be false. Upgrade it, or install an earlier torch."
        )


def check_model(model: Any) -> None:
    check_recorder()
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module; got {type(model).__name__}.")
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("The layers of a TorchScript model cannot be read. Pass the original.")
    for name, module in model.named_modules():
        if any(map(is_lazy, [*module.parameters(recurse=False), *module.buffers(recurse=False)])):
            raise lazy_error(name)


def lazy_error(name: str) -> ValueError:
    return ValueError(f"Module {name!r} is lazy, and has no weights yet. Run the model once.")


def is_parametrization(module_name: str) -> bool:
    return "parametrizations" in module_name.split(".")


def record(
    model: nn.Module,
    example: Any,
    is_input: Callable[[torch.Tensor], bool],
    always_copies: bool = False,
) -> Graph:
    """Run the model on `example`, which it may change. The tensors that are inputs vary."""
    recorder = _Recorder(model)
    for tensor in (*model.parameters(), *model.buffers()):
        recorder.graph.stored.setdefault(recorder.node_of(tensor), []).append(tensor)
    for tensor in filter(is_input, _tensors(example)):
        recorder.node_of(tensor).varies = True
    with recorder.following_modules(), _FunctionWatch(recorder, always_copies), recorder:
        output = _run(model, example)
    recorder.graph.outputs = [recorder.read(tensor, keep=True) for tensor in held_tensors(output)]
    return recorder.graph


def _run(model: nn.Module, example: Any) -> Any:
    try:
        return Call.of(example).on(model)
    except Exception as error:
        error.add_note(
            "The model failed on `example`. That is its input, such as torch.zeros(1, 3, 32, 32), "
            "a tuple of its arguments or a dict of them; not a shape, nor a NumPy array."
        )
        raise


class _Recorder(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.graph = Graph()
        self.names = {module: name for name, module in model.named_modules()}
        self.running = [model]
        self.states: dict[Any, Node] = {}
        self.copies: dict[tuple[Node, Layout], torch.Tensor] = {}
        self.orders = count()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Nothing is compiled in this pass, and the guard against it takes seconds to import.
        return False

    @contextmanager
    def following_modules(self) -> Iterator[None]:
        """Hooks that only tell which module an operation belongs to."""

        def enter(module: nn.Module, *_: Any) -> None:
            self.running.append(module)

        def leave(*_: Any) -> None:
            self.running.pop()

        with ExitStack() as stack:
            for module in self.names:
                if not isinstance(module, torch.jit.ScriptModule):
                    stack.enter_context(module.register_forward_pre_hook(enter, prepend=True))
                    stack.enter_context(module.register_forward_hook(leave, always_call=True))
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _is_composite(func):
            # Inference mode passes these on whole.
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        name, arguments, written = _parse(func, args, kwargs)
        operation = self.describe(name, arguments)
        read = {_memory(tensor) for tensor in _tensors((args, kwargs))}
        returned = func(*args, **kwargs)
        if name in _UNINITIALISED and returned.layout == torch.strided:
            # Two passes are compared, and must not differ in what they never use.
            returned.untyped_storage().fill_(0)

        tags = getattr(func, "tags", ())
        operation.is_random = torch.Tag.nondeterministic_seeded in tags
        if operation.varying and _escapes(operation, tags, returned):
            self.graph.escapes.append(operation)
        changed = [] if torch.Tag.inplace_view in tags else written
        new = [tensor for tensor in _tensors(returned) if _memory(tensor) not in read]
        if new or changed:
            self._write(operation, new + changed)
        return returned

    def describe(self, name: str, arguments: dict[str, Any]) -> Operation:
        module = self.running[-1]
        keep = any(self.node_of(tensor).varies for tensor in _tensors(arguments)) or (
            name == "convolution" and not is_parametrization(self.names[module])
        )
        values = tree_map_only(torch.Tensor, lambda tensor: self.read(tensor, keep), arguments)
        operation = Operation(name, values, module, self.names[module])
        if operation.varying and any(tensor.is_neg() for tensor in _tensors(arguments)):
            self.graph.lazily_negated.append(operation)
        return operation

    def node_of(self, tensor: torch.Tensor) -> Node:
        if (memory := _memory(tensor)) not in self.states:
            node = self.states[memory] = self._new_node(tensor, varies=False)
            node.sources = frozenset([node])
        return self.states[memory]

    def read(self, tensor: torch.Tensor, keep: bool) -> Value:
        node, layout = self.node_of(tensor), _layout(tensor)
        if node.varies or not keep or not _is_dense(tensor):
            return Value(node, layout, tensor.dtype)
        # The pass may change a constant after this use of it.
        distinct = tensor.detach()[tuple(slice(None if step else 1) for step in layout.strides)]
        known = self.copies.get((node, layout))
        if known is None or not (tensor.is_meta or same_values(distinct, known)):
            known = distinct if tensor.is_meta else distinct.to(HOST, copy=True)
            self.copies[node, layout] = known
        return Value(node, layout, tensor.dtype, known.expand(layout.shape))

    def _write(self, operation: Operation, tensors: list[torch.Tensor]) -> None:
        for result, tensor in enumerate(tensors):
            node = self._new_node(tensor, operation.is_random or bool(operation.varying))
            node.operation, node.result = operation, result
            parents = [value.node for value in operation.operands]
            node.previous = self.states.get(_memory(tensor))
            if node.base:
                node.varies |= node.base.varies
                parents.append(node.base)
            if not node.varies:
                node.sources = frozenset().union(*(parent.sources for parent in parents))
            self.states[_memory(tensor)] = node
            operation.results.append(node)
        self.graph.operations.append(operation)

    def _new_node(self, tensor: torch.Tensor, varies: bool) -> Node:
        size = tensor.untyped_storage().nbytes() // tensor.itemsize if _is_dense(tensor) else 0
        return Node(next(self.orders), size, tensor.dtype, tensor.device, _layout(tensor), varies)


class _FunctionWatch(TorchFunctionMode):
    """Sees what never reaches the dispatcher, or reaches it in pieces.

    Its presence also keeps torch's transformer layers from running as one operator.
    """

    def __init__(self, recorder: _Recorder, always_copies: bool) -> None:
        super().__init__()
        self.recorder, self.always_copies = recorder, always_copies

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(func, "__name__", "")) in _ESCAPES or name in _CONSTRUCTORS:
            given = [*args, *(kwargs or {}).values()]
            read = [part for part in given if name in _ESCAPES or not torch.is_tensor(part)]
            operation = self.recorder.describe(name, {"self": _tensors(read)})
            if operation.varying:
                self.recorder.graph.escapes.append(operation)
        if (
            name.startswith("lp_pool")
            and (norms := _as_norms(*args, **kwargs or {}, n_axes=int(name[7]))) is not None
        ):
            return norms
        result = func(*args, **kwargs or {})
        may_copy = name in MAYBE_COPIES or (name == "to" and "memory_format" in (kwargs or {}))
        if may_copy and self.always_copies and self.recorder.node_of(result).varies:
            source = _tensors((args, kwargs))[0]
            result = result.clone() if _memory(result) == _memory(source) else result
            self.recorder.graph.forced_copies.add(self.recorder.node_of(result).operation)
        return result


def _as_norms(
    input: torch.Tensor,
    norm_type: float,
    kernel_size: Any,
    stride: Any = None,
    ceil_mode: bool = False,
    *,
    n_axes: int,
) -> torch.Tensor | None:
    """Pooling by an even power as the norm of each window. Its powers and roots have no bound."""
    if norm_type % 2 or norm_type < 2 or ceil_mode:
        return None
    sides, steps = (np.resize(at, n_axes).tolist() for at in (kernel_size, stride or kernel_size))
    for axis, side, step in zip(range(input.ndim - n_axes, input.ndim), sides, steps, strict=True):
        input = input.unfold(axis, side, step)
    return torch.linalg.vector_norm(input, norm_type, [*range(-n_axes, 0)])


def _parse(func: Any, args: Any, kwargs: Any) -> tuple[str, dict[str, Any], list[torch.Tensor]]:
    """An operator's name, the arguments that it reads, and the tensors that it writes to."""
    if not hasattr(func, "_schema"):
        return func.name(), {"self": _tensors((args, kwargs))}, []
    name = func._schema.name.removeprefix("aten::").removesuffix("_")
    arguments, written = {}, []
    for place, parameter in enumerate(func._schema.arguments):
        given = kwargs.get(parameter.name, parameter.default_value)
        given = args[place] if place < len(args) else given
        if parameter.alias_info and parameter.alias_info.is_write:
            written += _tensors(given)
        if not (parameter.is_out or (parameter.name == "self" and name in _READS_NO_SELF)):
            arguments[parameter.name] = given
    return name, arguments, written


def _escapes(operation: Operation, tags: Any, returned: Any) -> bool:
    """Whether Python learns of the values, through a number or through the shape of a result."""
    if operation.name == "index":
        return not operation.varies_only_in("self")
    is_number = any(isinstance(leaf, bool | int | float) for leaf in tree_leaves(returned))
    return is_number or torch.Tag.dynamic_output_shape in tags


def _is_composite(func: Any) -> bool:
    return (
        getattr(func, "namespace", None) == "aten"
        and torch._C._dispatch_has_kernel(func.name())
        and torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), _COMPOSITE)
    )


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)


def _memory(tensor: torch.Tensor) -> Any:
    """A weak reference lets the values go, but keeps their address from being used again."""
    return StorageWeakRef(tensor.untyped_storage()) if _is_dense(tensor) else _Held(tensor)


class _Held:
    """A tensor as a key, by identity."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    def __hash__(self) -> int:
        return id(self.tensor)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Held) and other.tensor is self.tensor


def _layout(tensor: torch.Tensor) -> Layout:
    return Layout.of(tensor) if _is_dense(tensor) else Layout((), (), 0)


def _tensors(values: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def held_tensors(output: Any) -> list[torch.Tensor]:
    """The tensors in an output, also those inside dataclasses and other plain objects."""
    found, seen, pending = [], {}, [output]
    while pending:
        item = pending.pop()
        if isinstance(item, torch.Tensor):
            found.append(item)
        elif isinstance(item, list | tuple | set | frozenset | deque):
            pending += reversed(list(item))
        elif id(item) not in seen and not callable(item):
            seen[id(item)] = item
            slots = [getattr(item, name, None) for name in getattr(item, "__slots__", ())]
            table = item if isinstance(item, Mapping) else getattr(item, "__dict__", {})
            pending += [*table.values(), *slots][::-1]
    return found
