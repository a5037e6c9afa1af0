"""Loading a folder of images per class."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.utils import Bunch

from .._runtime.progress import Verbose
from ._listing import composed, list_classes
from ._reading import Reader, check_path


def load_image_folder(
    path: str | os.PathLike[str],
    size: int | tuple[int, ...],
    *,
    target_names: Sequence[str] | np.ndarray | None = None,
    crop: bool = False,
    raw: bool = False,
    keep_grey: bool = False,
    memmap_path: str | os.PathLike[str] | None = None,
    skip_broken: bool = False,
    n_jobs: int | None = None,
    verbose: Verbose = "auto",
) -> Bunch:
    """Read a folder per class into images or volumes of one size, and their labels.

    Each image is turned upright and stretched to `size`. Z-stacks and scans stay volumes. 8-bit
    photos become uint8 RGB, laid over white where they are transparent. Deeper files keep every
    level and band, as floats on the same scale: integers are divided by 257 and floats multiplied
    by 255. Missing pixels are NaN. Hidden files, sidecars and files such as text, tables and
    videos are ignored. Every other file is loaded or reported.

    Parameters
    ----------
    path : str or path
        A folder with one folder per class. A class's images may lie at any depth in its folder.
    size : int, (int, int) or (int, int, int)
        The side of the square images returned, or their height and width. Three sides ask for
        volumes, and give their depth first. Otherwise a volume keeps its number of slices.
    target_names : sequence of str, default=None
        The classes, in the order of their numbers. They may then be missing or empty, so pass the
        training set's when loading a validation set. By default, the sorted names of the folders.
    crop : bool, default=False
        Whether to keep each image's proportions, and cut off what does not fit around its centre.
    raw : bool, default=False
        Whether to return the stored values, without rescaling, inverting or converting them. Alpha
        is then a band. Missing pixels are still NaN.
    keep_grey : bool, default=False
        Whether grey images keep their one channel. Otherwise they get three equal ones, and mix
        with RGB images.
    memmap_path : str or path, default=None
        A ``.npy`` file to hold the images in place of memory. An existing file is replaced, but
        only once the new one is whole.
    skip_broken : bool, default=False
        Whether to leave out files that are damaged, in a format that is not read, or larger than
        ``PIL.Image.MAX_IMAGE_PIXELS``. Otherwise one error names them all. Files with different
        numbers of bands are an error either way.
    n_jobs : int, default=None
        Threads that decode; -1 is one per core. By default as many as torch uses, or fewer where
        memory is short.
    verbose : bool or "auto", default="auto"
        Whether to show a progress bar. "auto" shows it for long work in a terminal or a notebook.

    Returns
    -------
    data : Bunch
        With these fields:

        images : ndarray of shape (n, [depth,] height, width, channels)
            Sorted by class, then by file name. uint8 if every file has 8 bits and no missing
            pixels; otherwise float32, or float64 where float32 would lose a file's levels. With
            `memmap_path`, a read-only memory map.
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
    root = check_path("path", path)
    given_names = None if target_names is None else _check_target_names(target_names)
    reader = Reader(size, crop, raw, keep_grey, memmap_path, skip_broken, n_jobs, verbose)

    classes = {name: reader.samples(own) for name, own in list_classes(root, given_names).items()}
    files = [file for members in classes.values() for file in members]
    data = reader.read(files, root, None if given_names else partial(_emptied_classes, classes))
    counts = [sum(str(file) not in data.skipped for file in own) for own in classes.values()]
    data.target = np.repeat(np.arange(len(classes), dtype=np.int64), counts)
    data.target_names = np.array(list(classes))
    return data


def _emptied_classes(classes: dict[str, list[Path]], broken: dict[Path, str]) -> str | None:
    emptied = [name for name, files in classes.items() if all(file in broken for file in files)]
    if not emptied:
        return None
    return (
        f"Without them these classes have no images: {', '.join(map(repr, emptied))}. Replace "
        "the files, convert them to TIFF or PNG, or remove these classes' folders."
    )


def _check_target_names(value: Any) -> list[str]:
    is_ordered = np.iterable(value) and not isinstance(value, str | set | frozenset)
    names = list(value) if is_ordered else []
    if not names or not all(isinstance(name, str) for name in names):
        raise ValueError(f"target_names must be a list of folder names or None; got {value!r}.")
    names = [composed(str(name)) for name in names]
    if len(set(names)) < len(names):
        raise ValueError(f"target_names must name each class once; got {value!r}.")
    return names
