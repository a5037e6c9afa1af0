"""A stand-in for a GPU that finds tensors on the wrong device. The arithmetic stays on the CPU."""

from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from sklearn_convkernel._runtime import device
from sklearn_convkernel.myrtle import _backends

CARD = torch.device("cuda", 0)
MEMORY = 8 * 10**9
# Measured on an H100, however small the matrices are.
EIGH_BYTES_PER_MATRIX = 540_000


def tensors_in(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def on_card(tensor):
    return getattr(tensor, "is_on_card", False)


def is_device(value):
    return isinstance(value, torch.device) or (
        isinstance(value, str) and value.startswith(("cpu", "cuda"))
    )


class SimulatedCuda(TorchFunctionMode):
    """Marks the tensors that would be on the card, and raises where CUDA would."""

    n_operations_on_card = 0
    n_values_to_host = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = function.__name__
        if name == "pin_memory":
            return args[0]
        if (
            name in ("linalg_eigh", "linalg_eigvalsh")
            and on_card(args[0])
            and args[0].shape[:-2].numel() * EIGH_BYTES_PER_MATRIX > MEMORY
        ):
            raise torch.OutOfMemoryError("eigh has no room for its workspace")
        # These two and the setter of `data` serve `Module.to`.
        if function == torch.Tensor.data.__set__:
            args[0].is_on_card = on_card(args[1])
            return function(*args)
        if function is torch.device or name in ("_parse_to", "_has_compatible_shallow_copy_type"):
            return function(*args, **kwargs)
        if function == torch.Tensor.device.__get__ and on_card(args[0]):
            return CARD
        if name in ("numpy", "__array__") and on_card(args[0]):
            raise TypeError("can't convert a cuda tensor to numpy")

        # copy_ alone may cross between devices.
        inputs = tensors_in(args[0] if name == "copy_" else (args, kwargs))
        if name in ("__getitem__", "__setitem__") and on_card(args[0]):
            # Indices may stay on the host.
            inputs = tensors_in((args[0], args[2:]))
        to_card = any(map(on_card, inputs))
        if to_card and any(tensor.ndim and not on_card(tensor) for tensor in inputs):
            raise RuntimeError(f"{name} got tensors on cuda and on cpu")

        devices = [value for value in (*args, *kwargs.values()) if is_device(value)]
        moves = name == "cpu" or bool(devices)
        if moves:
            to_card = bool(devices) and str(devices[0]).startswith("cuda")
            args = ["cpu" if is_device(value) else value for value in args]
            kwargs = {key: "cpu" if is_device(value) else value for key, value in kwargs.items()}
        if moves and not to_card:
            self.n_values_to_host += sum(tensor.numel() for tensor in inputs if on_card(tensor))
        result = function(*args, **kwargs)
        if moves and inputs and result is inputs[0] and on_card(result) != to_card:
            result = result.clone()
        for tensor in tensors_in(result):
            tensor.is_on_card = to_card
        self.n_operations_on_card += to_card and not moves and bool(tensors_in(result))
        return result


@contextmanager
def simulated_cuda(gigabytes_per_second=10**6):
    """It has no Triton, so the torch twins run on it unless the CPU would be faster."""
    card = SimpleNamespace(memory_clock_rate=gigabytes_per_second * 1000, memory_bus_width=4000)
    with (
        patch.multiple(
            torch.cuda,
            is_available=lambda: True,
            is_bf16_supported=lambda *args, **kwargs: True,
            device_count=lambda: 1,
            mem_get_info=lambda device: (MEMORY, MEMORY),
            get_device_properties=lambda device: card,
            memory_reserved=lambda device: 0,
            memory_allocated=lambda device: 0,
        ),
        patch.object(_backends, "has_triton", lambda: False),
        patch.object(device, "_automatic_card", cache(device._automatic_card.__wrapped__)),
        SimulatedCuda() as mode,
    ):
        yield mode
