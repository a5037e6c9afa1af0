"""Suspending torch's reduced-precision modes, which are global, while this package computes."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock, local
from typing import Any

import torch

_lock = Lock()
# The device types that each thread is working on, and what to restore when the last one is done.
_thread = local()
_n_holds = 0
_changed: list[tuple[Any, str]] = []


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Suspend autocast, TF32 and bfloat16 products, whatever the caller has set."""
    _hold(device.type)
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        _release()


@contextmanager
def callers_precision() -> Iterator[None]:
    """For a user's own code, in which torch's older flags must stay readable."""
    held = [_release() for _ in range(len(_own_holds()))]
    try:
        yield
    finally:
        for device_type in reversed(held):
            _hold(device_type)


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))


def _own_holds() -> list[str]:
    return vars(_thread).setdefault("holds", [])


def _hold(device_type: str) -> None:
    global _n_holds
    backends: Any = torch.backends
    family = backends.cudnn if device_type == "cuda" else backends.mkldnn
    operations = family.conv, backends.cuda.matmul if device_type == "cuda" else family.matmul
    with _lock:
        # A setting reads as the value that it inherits. Going from the top down, only those that
        # the user has set are changed, and the others go on inheriting afterwards.
        for setting in (backends, family, *operations):
            if all(at.fp32_precision in ("ieee", "none") for at in operations):
                break
            if setting.fp32_precision != "ieee":
                _changed.append((setting, setting.fp32_precision))
                setting.fp32_precision = "ieee"
        _n_holds += 1
    _own_holds().append(device_type)


def _release() -> str:
    global _n_holds
    with _lock:
        _n_holds -= 1
        while _changed and not _n_holds:
            setting, value = _changed.pop()
            setting.fp32_precision = value
    return _own_holds().pop()
