"""Choosing a device, and moving arrays to and from it."""

import os
import warnings
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike

from .limits import is_worker, local_worker_rank
from .memory import HOST

# Data on its way through a fit stays a tensor where it is already on a GPU.
Values = np.ndarray | torch.Tensor


def resolve_device(device: str | torch.device) -> torch.device:
    """Turn an estimator's `device` into a device that this machine has."""
    name = str(device)
    if name == "auto":
        name = _automatic_card(os.getpid()) if torch.cuda.is_available() else "cpu"
    kind, colon, index = name.partition(":")
    if kind not in ("cpu", "cuda") or (colon and not index.isdigit()):
        raise ValueError(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:<n>'; got {device!r}.")
    if kind == "cuda" and int(index or 0) >= (found := torch.cuda.device_count()):
        raise ValueError(
            f"device={name!r} was asked for, but torch finds {found} CUDA devices. "
            "Use device='auto' or 'cpu', or install a CUDA driver and a CUDA build of torch."
        )
    return torch.device(name)


@cache
def _automatic_card(process: int) -> str:
    """The card, if torch runs on it. The workers of a local pool take the cards in turn."""
    n_cards = torch.cuda.device_count()
    name = f"cuda:{local_worker_rank() % n_cards}" if n_cards > 1 and is_worker() else "cuda"
    try:
        float(torch.ones(1, device=name).add(1).sum())
    except RuntimeError as error:
        warnings.warn(
            f"torch cannot run on this GPU ({str(error).splitlines()[0]}), so device='auto' uses "
            "the CPU. Install a build of torch that supports the card, or set device='cpu'.",
            stacklevel=3,
        )
        return "cpu"
    return name


def float_dtype(array: Any) -> np.dtype:
    """The dtype of results: float64 for float64 input, float32 for all other input."""
    is_double = array.dtype.kind == "f" and array.dtype.itemsize >= 8
    return np.dtype(np.float64 if is_double else np.float32)


def needs_float64(columns: np.ndarray) -> bool:
    """Whether a column, on the last axis, is so large or small that float32 cannot square it."""
    sizes = np.abs(columns).reshape(-1, columns.shape[-1]).max(axis=0, initial=0)
    return bool(np.any((sizes > 1e18) | ((sizes > 0) & (sizes < 1e-18))))


def torch_dtype(dtype: DTypeLike) -> torch.dtype:
    return getattr(torch, np.dtype(dtype).name)


def to_tensor(array: Values, device: torch.device, dtype: DTypeLike) -> torch.Tensor:
    """Put `array` on `device`. The result may share its memory, so never write to it."""
    if isinstance(array, torch.Tensor):
        return array.to(device, torch_dtype(dtype))
    # torch takes neither read-only memory nor a negative stride, even on an axis of length 1.
    shareable = array.flags.writeable and all(
        stride >= 0 and stride % array.itemsize == 0 for stride in array.strides
    )
    return torch.from_numpy(np.array(array, dtype, copy=None if shareable else True)).to(device)


def upload(array: np.ndarray, device: torch.device, dtype: DTypeLike) -> torch.Tensor:
    """`to_tensor` through pinned memory, which does not wait for the card's earlier work."""
    tensor = to_tensor(array, HOST, dtype)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def empty(shape: tuple[int, ...], device: torch.device, dtype: DTypeLike) -> torch.Tensor:
    """On the host NumPy allocates, since it asks for huge pages."""
    if device.type == "cpu":
        return torch.from_numpy(np.empty(shape, dtype))
    return torch.empty(shape, dtype=torch_dtype(dtype), device=device)


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().cpu().numpy()


def give_back_gpu_memory(device: str | torch.device) -> None:
    """torch keeps what it has freed, where other processes cannot use it."""
    if str(device) != "cpu" and torch.cuda.is_initialized():
        torch.cuda.empty_cache()
