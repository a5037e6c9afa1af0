"""Work that torch's compiler, its function transforms and our recorder must not look into."""

from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import nn

Result = TypeVar("Result")


class Opaque(nn.Module):
    """`opaque` runs `compute` as one operator, which has no gradient and may branch on values."""

    def __init__(self) -> None:
        super().__init__()
        self._register()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._register()

    def opaque(self, inputs: list[torch.Tensor], setting: int, length: int) -> torch.Tensor:
        """A vector of that `length`, in the `working` dtype of the first input."""
        return _compute([part.detach() for part in inputs], self.key, setting, length)

    def compute(self, inputs: list[torch.Tensor], setting: int) -> torch.Tensor:
        raise NotImplementedError

    def _register(self) -> None:
        self.key = id(self)
        _BY_KEY[self.key] = self


# An operator takes no Python object, so it finds its module by a number.
_BY_KEY: WeakValueDictionary[int, Opaque] = WeakValueDictionary()


@torch.library.custom_op("sklearn_convkernel::compute", mutates_args=())
def _compute(inputs: list[torch.Tensor], key: int, setting: int, length: int) -> torch.Tensor:
    with torch.autocast(inputs[0].device.type, enabled=False):
        return _BY_KEY[key].compute(inputs, setting)


@_compute.register_fake
def _(inputs: list[torch.Tensor], key: int, setting: int, length: int) -> torch.Tensor:
    return inputs[0].new_empty(length, dtype=working(inputs[0].dtype))


def working(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def aside(work: Callable[[], Result]) -> Result:
    """For running a model within its own pass. A new thread is in none of the caller's modes."""
    if torch.cuda.is_initialized():
        torch.cuda.current_stream().synchronize()
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(copy_context().run, work).result()


def eagerly(function: Callable[..., Result]) -> Callable[..., Result]:
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


class Remembered:
    """Results by key, until the tensors they are for change. No version counter sees all writes."""

    def __init__(self) -> None:
        self.values, self.tensors = dict[Hashable, float](), list[torch.Tensor]()

    def __call__(
        self, tensors: list[torch.Tensor], key: Hashable, compute: Callable[[], float]
    ) -> float:
        if len(tensors) != len(self.tensors) or not all(map(_is_same, tensors, self.tensors)):
            self.values, self.tensors = {}, [part.detach().clone() for part in tensors]
        if key not in self.values:
            self.values[key] = compute()
        return self.values[key]


def _is_same(tensor: torch.Tensor, known: torch.Tensor) -> bool:
    return (
        tensor.device == known.device and tensor.dtype == known.dtype and torch.equal(tensor, known)
    )
