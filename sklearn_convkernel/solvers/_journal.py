"""What a fit has finished, kept in a folder so that it can go on after an interruption."""

import secrets
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, count
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from .._runtime.checkpoint import file_name, load_arrays, save_arrays
from .._runtime.device import to_numpy, to_tensor
from .._runtime.memory import spans
from .._sklearn.inputs import from_containers
from ..design._plan import Job
from ..design._spaces import PrimalSpace, Space
from ._batches import Model
from ._rounds import State

# Formats 1 and 2 named their files after max_iter too. It is searched for within these limits.
_USUAL_MAX_ITER, _LARGEST_MAX_ITER = 1000, 100_000
_PROBE_ROWS = 16
# Rounding differs between machines and thread counts.
_PROBE_TOLERANCE = 1e-4
_MOST_PROBE_TOLERANCE = 1e-2
_ROUNDING = 8 * float(np.finfo(np.float32).eps)


@dataclass(frozen=True)
class Journal:
    """The entries of one fit. Without a folder it keeps nothing.

    Files are named by a hash of `prefix`, the entry and `suffix`, all of which are part of the
    saved format. `first_max_iter` is that of the fit that began a journal of format 1 or 2.
    """

    seed: int
    folder: Path | None = None
    prefix: tuple[Any, ...] = ()
    first_max_iter: int = 0
    suffix: str = ""

    @classmethod
    def open(cls, folder: Path, key: dict[str, str], rest: tuple, fresh_seed: int) -> Self:
        """Find the journal of the fit with the parameters `key`, whatever its max_iter was."""
        fresh = cls(fresh_seed, folder, ("rounds", key | {"max_iter": ""}, *rest))
        most = min(max(_USUAL_MAX_ITER, max_iter := int(key["max_iter"])), _LARGEST_MAX_ITER)
        firsts = chain([max_iter], range(1, most + 1)) if any(folder.glob("fit-*")) else []
        names = ((("fit", (key | {"max_iter": str(first)}, *rest)), first) for first in firsts)
        older = (cls(fresh_seed, folder, *name) for name in names)
        for journal in chain([fresh], older):
            if earlier := journal.load("start"):
                # An unseeded fit goes on with the seed that it began with.
                return replace(journal, seed=int(earlier[0]))
        return fresh

    def constrain(self, job: Job) -> Job:
        """Rounds go on in the space and the precision that they began in."""
        if saved := self.load("space"):
            return replace(job, earlier_space=_kind(str(saved[0])), int8=bool(saved[1]))
        return replace(job, earlier_space="format 1", int8=False) if self.load("start") else job

    def begin(self, probe: list[np.ndarray], is_int8: bool, space_name: str) -> Self:
        """Take up the entries of an earlier attempt whose steps gave the same `probe`.

        No description can tell that the body of a user's function, or a default, has changed.
        """
        # Rounds are the same whether or not the Gram matrix was kept.
        if (saved := self.load("space")) and _kind(str(saved[0])) == _kind(space_name):
            space_name = str(saved[0])
        self.save("space", [space_name, is_int8])
        for entry in chain(["start"], (f"start {number}" for number in count(1))):
            if not (earlier := self.load(entry)):
                attempt = secrets.randbits(63)
                self.save(entry, [self.seed, attempt, *probe])
                break
            if int(earlier[0]) == self.seed and _agree(probe, earlier[2:], is_int8):
                attempt = int(earlier[1])
                break
            if not saved:
                warnings.warn(
                    f"The rounds in {str(self.folder)!r} are from an earlier release, whose steps "
                    "gave other features, so this fit begins again. To resume them, set "
                    "scale_channels=False on each step, method='global' on ZCATransformer and "
                    "filters='random' on MyrtleRandomFeatures.",
                    stacklevel=2,
                )
        return replace(self, prefix=(*self.prefix, attempt, space_name))

    def section(self, suffix: str) -> Self:
        return replace(self, suffix=self.suffix + suffix)

    def load(self, entry: str) -> list[np.ndarray] | None:
        return load_arrays(self.folder / self._file_name(entry)) if self.folder else None

    def save(self, entry: str, values: Iterable[Any]) -> None:
        if self.folder:
            arrays = (np.asarray(from_containers(value)) for value in values)
            save_arrays(self.folder / self._file_name(entry), arrays)

    def _file_name(self, entry: str) -> str:
        return file_name(*self.prefix, entry + self.suffix)


def checkpointed(
    run: Callable[[State], Iterator[State]], state: State, journal: Journal
) -> Iterator[State]:
    """The states of `run(state)`: first those in the journal, then new ones, which it saves."""
    while saved := journal.load(f"round {state.n_rounds}"):
        state = State(models_from(saved, state.model.alpha.device)[0], state.n_rounds + 1)
        yield state
    for new in run(state):
        journal.save(f"round {new.n_rounds - 1}", new.model)
        yield new


def models_from(arrays: list[np.ndarray], device: torch.device) -> list[Model]:
    parts = [to_tensor(array, device, np.float64) for array in arrays]
    return [Model(*parts[span]) for span in spans(len(parts), len(Model._fields))]


def probe_steps(space: Space, n_rows: int, device: torch.device) -> list[np.ndarray]:
    """The kernel of the first few samples as the first round would see them, and some outputs.

    The kernel alone would be the same for pixels that are mirrored or turned.
    """
    rows = np.arange(min(_PROBE_ROWS, n_rows))
    coefficients = np.random.RandomState(0).randn(space.n_coefficients, 1)

    def look(space: Space) -> list[np.ndarray]:
        gram, outputs, _ = space.visit(rows, to_tensor(coefficients, device, np.float64), 0)
        return [to_numpy(gram), to_numpy(outputs)]

    probe = look(space)
    if isinstance(space, PrimalSpace) and space.augment and not _agree(probe, look(space)):
        # The augmentation has a generator of its own, so its draws never repeat.
        return look(replace(space, augment=None))
    return probe


def _kind(space_name: str) -> Any:
    return "primal" if space_name.startswith(PrimalSpace.checkpoint_name) else "dual"


def _agree(probe: list[np.ndarray], earlier: list[np.ndarray], is_int8: bool = False) -> bool:
    return len(probe) == len(earlier) and all(
        np.abs(now - before).max() <= _tolerance(before, is_int8)
        for now, before in zip(probe, earlier, strict=True)
    )


def _tolerance(values: np.ndarray, is_int8: bool) -> float:
    """Allows for rounding, but stays under the spread: a kernel can be nearly constant."""
    spread, rounding = float(np.ptp(values)), _ROUNDING * float(np.abs(values).max())
    if is_int8:
        return _MOST_PROBE_TOLERANCE * spread
    return min(max(_PROBE_TOLERANCE * spread, rounding), _MOST_PROBE_TOLERANCE * spread)
