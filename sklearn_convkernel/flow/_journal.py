"""What a fit has finished, kept in a folder so that it can go on after an interruption."""

import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from .._common.checkpoint import file_name, load_arrays, save_arrays
from .._common.inputs import from_containers

# Rounding differs between machines and thread counts.
_PROBE_TOLERANCE = 1e-4


class Journal:
    """The entries of one fit, which `description` names. Without a folder it keeps nothing."""

    def __init__(self, folder: Path | None, description: Any, fresh_seed: int) -> None:
        self.folder = folder
        self.prefix: tuple[Any, ...] = ("fit", description)
        self.earlier = self.load("start")
        # An unseeded fit goes on with the seed that it began with.
        self.seed = int(self.earlier[0]) if self.earlier else fresh_seed

    def begin(self, probe: np.ndarray, space_name: str) -> None:
        """Take up the earlier entries, if the steps still give the same few kernel values.

        No description can tell that the body of a user's function has changed.
        """
        if self.earlier and _agree(probe, self.earlier[2]):
            attempt = int(self.earlier[1])
        else:
            attempt = secrets.randbits(63)
            self.save("start", [self.seed, attempt, probe])
        self.prefix = (*self.prefix, attempt, space_name)

    def load(self, entry: str) -> list[np.ndarray] | None:
        return load_arrays(self.folder / file_name(*self.prefix, entry)) if self.folder else None

    def save(self, entry: str, values: Iterable[Any]) -> None:
        if self.folder:
            arrays = (np.asarray(from_containers(value)) for value in values)
            save_arrays(self.folder / file_name(*self.prefix, entry), arrays)


def _agree(probe: np.ndarray, earlier: np.ndarray) -> bool:
    return bool(np.abs(probe - earlier).max() <= _PROBE_TOLERANCE * np.abs(earlier).max())
