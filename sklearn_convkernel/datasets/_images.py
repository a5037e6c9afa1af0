"""Loading images that have no classes."""

import io
import os
from collections.abc import Iterable
from typing import Any

from sklearn.utils import Bunch

from .._runtime.progress import Verbose
from ._listing import list_files
from ._reading import Reader, check_path


def load_images(
    paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    size: int | tuple[int, ...],
    *,
    crop: bool = False,
    raw: bool = False,
    keep_grey: bool = False,
    memmap_path: str | os.PathLike[str] | None = None,
    skip_broken: bool = False,
    n_jobs: int | None = None,
    verbose: Verbose = "auto",
) -> Bunch:
    """Read image files without labels, into the pixels that `load_image_folder` would give.

    Use it for new images to predict, or where the targets come from a table.

    Parameters
    ----------
    paths : str, path or list of them
        Files, which keep their order, or folders, whose images at any depth come sorted by name.
    size : int, (int, int) or (int, int, int)
        The side of the square images returned, or their height and width. Three sides ask for
        volumes, and give their depth first. Otherwise a volume keeps its number of slices.
    crop, raw, keep_grey, memmap_path, skip_broken, n_jobs, verbose
        As for `load_image_folder`.

    Returns
    -------
    data : Bunch
        With these fields:

        images : ndarray of shape (n, [depth,] height, width, channels)
            uint8, float32 or float64. With `memmap_path`, a read-only memory map.
        filenames : str ndarray of shape (n,)
            Each image's absolute path.
        skipped : dict of str to str
            The path of each file that `skip_broken` left out, and the reason.

    Examples
    --------
    >>> from pathlib import Path
    >>> from tempfile import TemporaryDirectory
    >>> from PIL import Image
    >>> from sklearn_convkernel.datasets import load_images
    >>> with TemporaryDirectory() as folder:
    ...     Image.new("RGB", (64, 48), "red").save(Path(folder, "new.png"))
    ...     data = load_images(Path(folder, "new.png"), 32)
    >>> data.images.shape
    (1, 32, 32, 3)
    """
    reader = Reader(size, crop, raw, keep_grey, memmap_path, skip_broken, n_jobs, verbose)
    is_list = isinstance(paths, Iterable) and not isinstance(paths, str | bytes | io.IOBase)
    several: Any = paths if is_list else [paths]
    given = [check_path("Each of paths", path) for path in several]
    if not given:
        raise ValueError("paths is empty. Pass image files, or folders of them.")
    return reader.read(reader.samples([file for path in given for file in list_files(path)]))
