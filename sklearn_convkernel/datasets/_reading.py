"""Reading a list of files into one array, with an account of those that cannot be read."""

import os
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import joblib
import numpy as np
from sklearn.utils import Bunch

from .._common.memory import threads_that_fit
from .._common.parameters import (
    check_choice,
    check_integer,
    check_n_jobs,
    check_verbose,
    expand_home,
)
from .._common.progress import Verbose, progress
from ._decoding import BYTES_PER_THREAD, decode_all
from ._storage import store_in_file, store_in_memory

# Given the files that cannot be read, says why they cannot be left out, if that is so.
Objection = Callable[[dict[Path, str]], str | None]


class Reader:
    """The settings that the loaders share. They are checked before any folder is listed."""

    def __init__(
        self, size: Any, memmap_path: Any, skip_broken: bool, n_jobs: Any, verbose: Verbose
    ) -> None:
        self.sides = _check_size(size)
        self.memmap_file = None if memmap_path is None else _check_memmap_path(memmap_path)
        check_choice("skip_broken", skip_broken, (True, False))
        check_verbose(verbose)
        self.n_threads = _count_threads(n_jobs)
        self.skip_broken, self.verbose = skip_broken, verbose

    def read(
        self, files: Sequence[Path], root: Path | None = None, objection: Objection | None = None
    ) -> Bunch:
        """`images`, `filenames` and `skipped`. An error names files by their path from `root`."""
        broken: dict[Path, str] = {}

        def readable(outcomes: Iterable[np.ndarray | str]) -> Generator[np.ndarray, None, None]:
            with progress(outcomes, "Reading images", self.verbose, len(files)) as bar:
                for file, outcome in zip(files, bar, strict=True):
                    if isinstance(outcome, str):
                        broken[file] = outcome
                    else:
                        yield outcome
            # Raised from within, so that the store gives up before it replaces a file.
            if way_out := self._way_out(files, broken, objection):
                raise _broken_error(len(files), broken, root, way_out)

        shape = (len(files), *self.sides, 3)
        with (
            closing(decode_all(files, *self.sides, self.n_threads)) as outcomes,
            closing(readable(outcomes)) as pixels,
        ):
            if self.memmap_file is None:
                images = store_in_memory(pixels, shape)
            else:
                images = store_in_file(pixels, shape, self.memmap_file)
        return Bunch(
            images=images,
            filenames=np.array([str(file) for file in files if file not in broken]),
            skipped={str(file): reason for file, reason in broken.items()},
        )

    def _way_out(
        self, files: Sequence[Path], broken: dict[Path, str], objection: Objection | None
    ) -> str | None:
        none_is_left = all(file in broken for file in files)
        if (none_is_left or not self.skip_broken) and not all(map(os.path.lexists, broken)):
            return "Check the paths of those that are missing. Expand a pattern with Path.glob."
        if none_is_left:
            return "Replace them, or convert them to PNG or JPEG."
        if objection and (reason := objection(broken)):
            return reason
        if broken and not self.skip_broken:
            return "Replace them, convert them to PNG or JPEG, or set skip_broken=True."
        return None


def _broken_error(
    n_files: int, broken: dict[Path, str], root: Path | None, way_out: str
) -> ValueError:
    where = f" in '{root}'" if root else ""
    lines = "".join(
        f"\n  {file.relative_to(root) if root else file}: {reason}"
        for file, reason in broken.items()
    )
    return ValueError(
        f"{len(broken):,} of the {n_files:,} files{where} cannot be read. {way_out}{lines}"
    )


def check_path(name: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise ValueError(f"{name} must be a str or a path; got {value!r}.")
    if value == "":
        raise ValueError(f"{name} must not be blank. The working directory is '.'.")
    return expand_home(value).absolute()


def _check_memmap_path(value: Any) -> Path:
    file = check_path("memmap_path", value)
    # A slip must not replace a photo, or any other kind of file.
    if file.suffix.lower() != ".npy":
        raise ValueError(f"memmap_path must end in '.npy'; got {os.fspath(value)!r}.")
    return file.resolve()


def _check_size(size: Any) -> tuple[int, int]:
    sides = tuple(size) if np.iterable(size) and not isinstance(size, str) else (size, size)
    if len(sides) != 2:
        raise ValueError(f"size must be an integer or (height, width); got {size!r}.")
    for side in sides:
        check_integer("size", side, 1)
    return int(sides[0]), int(sides[1])


def _count_threads(n_jobs: Any) -> int:
    check_n_jobs(n_jobs)
    if n_jobs is None:
        return threads_that_fit(BYTES_PER_THREAD)
    # Not effective_n_jobs, which under Dask counts the cores of the whole cluster.
    return int(n_jobs) if int(n_jobs) > 0 else max(1, joblib.cpu_count() + 1 + int(n_jobs))
