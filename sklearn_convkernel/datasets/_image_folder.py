"""Loading a folder of images per class."""

import os
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import joblib
import numpy as np
from sklearn.utils import Bunch

from .._common.memory import threads_that_fit
from .._common.parameters import check_choice, check_integer, check_n_jobs, check_verbose
from .._common.progress import Verbose, progress
from ._decoding import BYTES_PER_THREAD, decode_all
from ._listing import composed, list_classes
from ._storage import store_in_file, store_in_memory


def load_image_folder(
    path: str | os.PathLike[str],
    size: int | tuple[int, int],
    *,
    target_names: Sequence[str] | np.ndarray | None = None,
    memmap_path: str | os.PathLike[str] | None = None,
    skip_broken: bool = False,
    n_jobs: int | None = None,
    verbose: Verbose = "auto",
) -> Bunch:
    """Read a folder per class into RGB images of one size, and their labels.

    Each image is turned upright by its EXIF tag, laid over white where it is transparent, scaled
    until it covers `size`, and cropped at the centre. Hidden files, system litter and files such
    as text, tables and videos are ignored. Every other file is loaded or reported.

    Parameters
    ----------
    path : str or path
        A folder with one folder per class. A class's images may lie at any depth in its folder.
    size : int or (int, int)
        The side of the square images returned, or their height and width.
    target_names : sequence of str, default=None
        The classes, in the order of their numbers. They may then be missing or empty, so pass the
        training set's when loading a validation set. By default, the sorted names of the folders.
    memmap_path : str or path, default=None
        A ``.npy`` file to hold the images in place of memory. An existing file is replaced, but
        only once the new one is whole.
    skip_broken : bool, default=False
        Whether to leave out files that are damaged, in a format that Pillow cannot read, or larger
        than ``PIL.Image.MAX_IMAGE_PIXELS``. Otherwise one error names them all.
    n_jobs : int, default=None
        Threads that decode; -1 is one per core. By default as many as torch uses, or fewer where
        memory is short.
    verbose : bool or "auto", default="auto"
        Whether to show a progress bar. "auto" shows it for long work in a terminal or a notebook.

    Returns
    -------
    data : Bunch
        With these fields:

        images : uint8 ndarray of shape (n, height, width, 3)
            Sorted by class, then by file name. With `memmap_path`, a read-only memory map.
        target : int64 ndarray of shape (n,)
            Each image's index into `target_names`.
        target_names : str ndarray of shape (n_classes,)
            The classes, in Unicode's composed form (NFC).
        filenames : str ndarray of shape (n,)
            Each image's absolute path.
        skipped : dict of str to str
            The path of each file that `skip_broken` left out, and the reason.

    Examples
    --------
    >>> from pathlib import Path
    >>> from tempfile import TemporaryDirectory
    >>> from PIL import Image
    >>> from sklearn_convkernel.datasets import load_image_folder
    >>> with TemporaryDirectory() as folder:
    ...     for colour in ("red", "blue"):
    ...         Path(folder, colour).mkdir()
    ...         Image.new("RGB", (64, 48), colour).save(Path(folder, colour, "1.png"))
    ...     data = load_image_folder(folder, 32)
    >>> data.images.shape
    (2, 32, 32, 3)
    >>> data.target_names[data.target].tolist()
    ['blue', 'red']
    >>> data.images[:, 0, 0].tolist()
    [[0, 0, 255], [255, 0, 0]]
    """
    root = _check_path("path", path)
    height, width = _check_size(size)
    given_names = None if target_names is None else _check_target_names(target_names)
    memmap_file = None if memmap_path is None else _check_memmap_path(memmap_path)
    check_choice("skip_broken", skip_broken, (True, False))
    n_threads = _count_threads(n_jobs)
    check_verbose(verbose)

    classes = list_classes(root, given_names)
    files = [file for members in classes.values() for file in members]
    broken: dict[Path, str] = {}

    def readable_images(outcomes: Iterable[np.ndarray | str]) -> Generator[np.ndarray, None, None]:
        with progress(outcomes, "Reading images", verbose, len(files)) as bar:
            for file, outcome in zip(files, bar, strict=True):
                if isinstance(outcome, str):
                    broken[file] = outcome
                else:
                    yield outcome
        # Raised from within, so that the store gives up before it replaces a file.
        _check_broken(root, classes, broken, skip_broken, allow_empty=given_names is not None)

    shape = (len(files), height, width, 3)
    with (
        closing(decode_all(files, height, width, n_threads)) as outcomes,
        closing(readable_images(outcomes)) as readable,
    ):
        if memmap_file is None:
            images = store_in_memory(readable, shape)
        else:
            images = store_in_file(readable, shape, memmap_file)

    counts = [sum(file not in broken for file in members) for members in classes.values()]
    return Bunch(
        images=images,
        target=np.repeat(np.arange(len(classes), dtype=np.int64), counts),
        target_names=np.array(list(classes)),
        filenames=np.array([str(file) for file in files if file not in broken]),
        skipped={str(file): reason for file, reason in broken.items()},
    )


def _check_broken(
    root: Path,
    classes: dict[str, list[Path]],
    broken: dict[Path, str],
    skip_broken: bool,
    allow_empty: bool,
) -> None:
    n_files = sum(map(len, classes.values()))
    emptied = [name for name, files in classes.items() if all(file in broken for file in files)]
    if len(broken) == n_files:
        way_out = "Replace them, or convert them to PNG or JPEG."
    elif emptied and not allow_empty:
        way_out = (
            f"Without them these classes have no images: {', '.join(map(repr, emptied))}. Replace "
            "the files, convert them to PNG or JPEG, or remove these classes' folders."
        )
    elif broken and not skip_broken:
        way_out = "Replace them, convert them to PNG or JPEG, or set skip_broken=True."
    else:
        return
    lines = "".join(f"\n  {file.relative_to(root)}: {reason}" for file, reason in broken.items())
    raise ValueError(
        f"{len(broken):,} of the {n_files:,} files in '{root}' cannot be read. {way_out}{lines}"
    )


def _check_path(name: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise ValueError(f"{name} must be a str or a path; got {value!r}.")
    return Path(value).expanduser().absolute()


def _check_memmap_path(value: Any) -> Path:
    file = _check_path("memmap_path", value)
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


def _check_target_names(value: Any) -> list[str]:
    is_ordered = np.iterable(value) and not isinstance(value, str | set | frozenset)
    names = list(value) if is_ordered else []
    if not names or not all(isinstance(name, str) for name in names):
        raise ValueError(f"target_names must be a list of folder names or None; got {value!r}.")
    names = [composed(str(name)) for name in names]
    if len(set(names)) < len(names):
        raise ValueError(f"target_names must name each class once; got {value!r}.")
    return names


def _count_threads(n_jobs: Any) -> int:
    check_n_jobs(n_jobs)
    if n_jobs is None:
        return threads_that_fit(BYTES_PER_THREAD)
    # Not effective_n_jobs, which under Dask counts the cores of the whole cluster.
    return int(n_jobs) if int(n_jobs) > 0 else max(1, joblib.cpu_count() + 1 + int(n_jobs))
