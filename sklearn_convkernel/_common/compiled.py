"""What the Numba kernels share. Only their modules import this one, since Numba is slow to load."""

from collections.abc import Callable
from typing import Any

import numba


def entry_point(function: Callable[..., Any]) -> Any:
    """Compile on first use, run without the GIL, and keep the code on disk where that can be."""
    try:
        return numba.njit(nogil=True, cache=True)(function)
    except RuntimeError:  # Neither the package nor the user's cache folder is writable.
        return numba.njit(nogil=True)(function)
