"""Finding the classes and files of a folder, in an order that no platform changes."""

import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

from PIL import Image

from ._litter import is_litter, may_be_image

_SUFFIXES_BEYOND_PILLOW = {
    *(".heic", ".heif", ".hif", ".avif", ".jxl", ".svg", ".dcm", ".nii", ".gz"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2"),
}
_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "dev", "test", "testing"}
_LAYOUT = "Each class needs a folder of its own, as in path/cats/1.jpg and path/dogs/1.jpg."


def composed(name: str) -> str:
    """One spelling for a name: macOS may store an accented letter as two characters."""
    return unicodedata.normalize("NFC", name)


def list_classes(root: Path, target_names: list[str] | None) -> dict[str, list[Path]]:
    """The files of each class, with the classes in the order of their numbers."""
    folders = _class_folders(root)
    names = [composed(folder.name) for folder in folders]
    if target_names is None:
        _refuse_level_above(root, folders)
    elif unknown := [name for name in names if name not in target_names]:
        raise ValueError(
            f"'{root}' has class folders that target_names lacks: {quoted(unknown)}. Rename them, "
            "move them away, or add them to the end of target_names."
        )

    classes: dict[str, list[Path]] = {name: [] for name in target_names or names}
    for name, folder in zip(names, folders, strict=True):
        classes[name] += _files_below(folder, [root.resolve()])
    if not any(classes.values()):
        raise ValueError(f"The class folders in '{root}' hold no images. {_LAYOUT}")
    if target_names is None and (empty := [name for name in classes if not classes[name]]):
        raise ValueError(
            f"These class folders in '{root}' hold no images: {quoted(empty)}. Fill or remove "
            "them, or list all the classes in target_names to allow empty ones."
        )
    return classes


def list_files(path: Path) -> list[Path]:
    """A folder's images, at any depth. Any other path is an image, whatever its name."""
    if not path.is_dir():
        return [path]
    if not (files := list(_files_below(path, []))):
        raise ValueError(f"The folder '{path}' holds no images. Check paths.")
    return files


def _class_folders(root: Path) -> list[Path]:
    if not root.exists():
        raise FileNotFoundError(f"There is no folder '{root}'. Check path. {_LAYOUT}")
    if not root.is_dir():
        raise NotADirectoryError(
            f"'{root}' is a file, and path must be a folder; unpack an archive first. {_LAYOUT}"
        )
    entries = _sorted_entries(root)
    folders = [entry for entry in entries if entry.is_dir()]
    others = [entry for entry in entries if not entry.is_dir() and may_be_image(entry)]
    image_suffixes = {*Image.registered_extensions(), *_SUFFIXES_BEYOND_PILLOW}
    if loose := [file.name for file in others if file.suffix.lower() in image_suffixes]:
        raise ValueError(
            f"Images lie loose in '{root}', where they have no class: {quoted(loose, most=5)}. "
            f"{_LAYOUT} Move them, or pass the folder above if this one is a class. For images "
            "without labels, use load_images."
        )
    if dangling := [link.name for link in others if not link.exists()]:
        raise FileNotFoundError(
            f"These links in '{root}' lead nowhere, and may be classes: {quoted(dangling)}. "
            "Mend or remove them."
        )
    if not folders:
        raise ValueError(f"'{root}' has no class folders. {_LAYOUT}")
    return folders


def _refuse_level_above(root: Path, folders: list[Path]) -> None:
    """Nested folders are allowed, so a path one level too high would load, with wrong classes."""
    if len(folders) == 1 and _has_folders(folders[0]):
        raise ValueError(
            f"'{root}' holds only the folder {folders[0].name!r}, which has folders of its own. "
            "Pass that one as path, or list it in target_names if it is the only class."
        )
    splits = [folder for folder in folders if folder.name.lower() in _SPLIT_NAMES]
    # One such name alone may be a class: "train" is one in many data sets.
    if len(splits) > len(folders) / 2 and any(map(_has_folders, splits)):
        raise ValueError(
            f"The folders in '{root}' look like the splits of a data set, not like its classes: "
            f"{quoted(folder.name for folder in folders)}. Pass one of them as path, or list "
            "them in target_names if they are the classes."
        )


def _has_folders(folder: Path) -> bool:
    return any(entry.is_dir() for entry in _sorted_entries(folder))


def _files_below(folder: Path, visiting: list[Path]) -> Iterator[Path]:
    # A link to a folder above would never end, and would pull in the other classes.
    resolved = folder.resolve()
    if any(above.is_relative_to(resolved) for above in visiting):
        return
    for entry in _sorted_entries(folder):
        if entry.is_dir():
            yield from _files_below(entry, [*visiting, resolved])
        # A dangling link is a broken image. Opening a pipe would wait for ever.
        elif may_be_image(entry) and (entry.is_file() or not entry.exists()):
            yield entry


def _sorted_entries(folder: Path) -> list[Path]:
    entries = (entry for entry in folder.iterdir() if not is_litter(entry))
    return sorted(entries, key=lambda entry: (composed(entry.name), entry.name))


def quoted(names: Iterable[str], most: int | None = None) -> str:
    every = [repr(name) for name in names]
    n_more = len(every) - len(every[:most])
    return ", ".join(every[:most]) + (f" and {n_more:,} more" if n_more else "")
