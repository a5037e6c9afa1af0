"""Reading a list of files into one array, with an account of those that cannot be read."""

import os
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import joblib
import numpy as np
from sklearn.utils import Bunch

from .._runtime.memory import threads_that_fit
from .._runtime.paths import expand_home
from .._runtime.progress import Verbose, progress
from .._sklearn.parameters import check_choice, check_integer, check_n_jobs, check_verbose
from ._decoding import BYTES_PER_THREAD, decode_all
from ._listing import quoted
from ._request import Request
from ._scans import dicom_series
from ._storage import store_in_file, store_in_memory

# Given the files that cannot be read, says why they cannot be left out, if that is so.
Objection = Callable[[dict[Path, str]], str | None]

_MOST_NAMES = 10


class Reader:
    """The settings that the loaders share. They are checked before any folder is listed."""

    def __init__(
        self,
        size: Any,
        crop: bool,
        raw: bool,
        keep_grey: bool,
        memmap_path: Any,
        skip_broken: bool,
        n_jobs: Any,
        verbose: Verbose,
    ) -> None:
        check_choice("raw", raw, (True, False))
        check_choice("keep_grey", keep_grey, (True, False))
        check_choice("crop", crop, (True, False))
        self.request = Request(*_check_size(size), crop, raw, _count_threads(n_jobs))
        self.grey_channels = 1 if keep_grey else 3
        self.memmap_file = None if memmap_path is None else _check_memmap_path(memmap_path)
        check_choice("skip_broken", skip_broken, (True, False))
        check_verbose(verbose)
        self.skip_broken, self.verbose = skip_broken, verbose

    def samples(self, files: Sequence[Path]) -> list[Path]:
        """Where volumes are asked for, the first slice of a DICOM series stands for them all."""
        series = dicom_series([*dict.fromkeys(files)]) if self.request.depth else {}
        self.request.series.update(series)
        others = {file for members in series.values() for file in members[1:]}
        return [file for file in files if file not in others]

    def read(
        self, files: Sequence[Path], root: Path | None = None, objection: Objection | None = None
    ) -> Bunch:
        """`images`, `filenames` and `skipped`. An error names files by their path from `root`."""
        broken: dict[Path, str] = {}
        by_bands: dict[tuple[int, int], list[Path]] = {}

        def readable(outcomes: Iterable[np.ndarray | str]) -> Generator[np.ndarray, None, None]:
            channel_counts = set()
            with progress(outcomes, "Reading images", self.verbose, len(files)) as bar:
                for file, outcome in zip(files, bar, strict=True):
                    if isinstance(outcome, str):
                        broken[file] = outcome
                        continue
                    depth, n_bands = len(outcome) if outcome.ndim == 4 else 1, outcome.shape[-1]
                    by_bands.setdefault((depth, n_bands), []).append(file)
                    n_channels = (
                        self.grey_channels if (outcome.ndim, n_bands) == (3, 1) else n_bands
                    )
                    channel_counts.add((depth, n_channels))
                    # After a mismatch, the rest are read only to be named.
                    if len(channel_counts) == 1:
                        yield outcome if n_channels == n_bands else np.dstack([outcome] * 3)
            # Raised from within, so that the store gives up before it replaces a file.
            if len(channel_counts) > 1:
                raise _bands_error(by_bands, root, self.grey_channels == 1)
            if way_out := self._way_out(files, broken, objection):
                raise _broken_error(len(files), broken, root, way_out)

        shape: Any = (len(files), *self.request.size, self.grey_channels)
        if self.request.depth:
            shape = (len(files), self.request.depth, *self.request.size, 1)
        with (
            closing(decode_all(files, self.request)) as outcomes,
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
            return "Replace them, or convert them to TIFF or PNG."
        if objection and (reason := objection(broken)):
            return reason
        if broken and not self.skip_broken:
            return "Replace them, convert them to TIFF or PNG, or set skip_broken=True."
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


def _bands_error(
    by_bands: dict[tuple[int, int], list[Path]], root: Path | None, keep_grey: bool
) -> ValueError:
    # The odd ones out come first. Stacks may have as many depths as there are files.
    groups = sorted(by_bands.items(), key=lambda group: len(group[1]))
    lines = [
        f"{depth:,} slices of " * (depth > 1)
        + f"{n_bands:,} band{'s' * (n_bands > 1)} in {len(files):,} file{'s' * (len(files) > 1)}: "
        + quoted((str(file.relative_to(root) if root else file) for file in files), _MOST_NAMES)
        for (depth, n_bands), files in groups
    ]
    if len(lines) > _MOST_NAMES:
        lines[_MOST_NAMES - 1 : -1] = [f"{len(lines) - _MOST_NAMES:,} other numbers of bands"]
    advice = "Give them all the same bands, or load each kind on its own."
    depths, counts = map(set, zip(*by_bands, strict=True))
    if len(depths) > 1:
        advice = "For volumes of unlike depths, set size=(depth, height, width)."
    if keep_grey and {1, 3} <= counts:
        advice += " With keep_grey=False, grey files mix with RGB."
    if {3, 4} <= counts or {1, 2} <= counts:
        advice += " Alpha counts as a band in TIFF and JPEG 2000, and wherever raw=True."
    where = f" in '{root}'" if root else ""
    return ValueError(
        "\n  ".join([f"The files{where} have different numbers of bands. {advice}", *lines])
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


def _check_size(size: Any) -> tuple[tuple[int, int], int | None]:
    """The height and the width, and any depth."""
    sides = tuple(size) if np.iterable(size) and not isinstance(size, str) else (size, size)
    if len(sides) not in (2, 3):
        raise ValueError(
            f"size must be an integer, (height, width) or (depth, height, width); got {size!r}."
        )
    for side in sides:
        check_integer("size", side, 1)
    return (int(sides[-2]), int(sides[-1])), int(sides[0]) if sides[2:] else None


def _count_threads(n_jobs: Any) -> int:
    check_n_jobs(n_jobs)
    if n_jobs is None:
        return threads_that_fit(BYTES_PER_THREAD)
    # Not effective_n_jobs, which under Dask counts the cores of the whole cluster.
    return int(n_jobs) if int(n_jobs) > 0 else max(1, joblib.cpu_count() + 1 + int(n_jobs))
