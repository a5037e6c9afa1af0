"""Telling by its name what is certainly not one of the user's images.

All else goes to the decoder, so that a photo in an unforeseen format is reported and not lost.
"""

from pathlib import Path

_SYSTEM_NAMES = {
    *("__macosx", "icon\r"),  # macOS
    *("$recycle.bin", "system volume information"),  # Windows
    *("@eadir", "#recycle", "lost+found"),  # file servers and Linux
    "__pycache__",
}
_DOCUMENT_NAMES = {"readme", "license", "licence", "copying"}
_OTHER_SUFFIXES = {
    *(".txt", ".md", ".rst", ".log", ".htm", ".html", ".pdf", ".doc", ".docx"),
    *(".csv", ".tsv", ".json", ".jsonl", ".xml", ".yaml", ".yml", ".toml", ".xls", ".xlsx"),
    *(".npy", ".npz", ".mat", ".h5", ".hdf5", ".pkl", ".pt", ".pth", ".parquet", ".cache"),
    *(".db", ".ini", ".lnk", ".url", ".identifier", ".xmp", ".aae", ".thm", ".md5", ".sha256"),
    *(".py", ".ipynb", ".sh", ".zip", ".tar", ".gz", ".tgz", ".7z", ".rar"),
    *(".mp4", ".mov", ".avi", ".mkv", ".webm", ".mp3", ".wav"),
}


def is_litter(entry: Path) -> bool:
    """Whether a file or folder is hidden, or was left by the system."""
    return entry.name.startswith(".") or entry.name.lower() in _SYSTEM_NAMES


def may_be_image(file: Path) -> bool:
    return file.suffix.lower() not in _OTHER_SUFFIXES and file.name.lower() not in _DOCUMENT_NAMES
