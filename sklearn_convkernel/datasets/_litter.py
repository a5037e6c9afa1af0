"""Telling by its name what is certainly not one of the user's images.

All else goes to the decoder, so that a photo in an unforeseen format is reported and not lost.
"""

import os
from pathlib import Path

NIFTI_SUFFIXES = ".nii", ".nii.gz"

_SYSTEM_NAMES = {
    *("__macosx", "icon\r"),  # macOS
    *("$recycle.bin", "system volume information"),  # Windows
    *("@eadir", "#recycle", "lost+found"),  # file servers and Linux
    "__pycache__",
}
_DOCUMENT_NAMES = {"readme", "license", "licence", "copying", "dicomdir"}
_OTHER_SUFFIXES = {
    *(".txt", ".md", ".rst", ".log", ".htm", ".html", ".pdf", ".doc", ".docx"),
    *(".csv", ".tsv", ".json", ".jsonl", ".xml", ".yaml", ".yml", ".toml", ".xls", ".xlsx"),
    *(".npy", ".npz", ".mat", ".h5", ".hdf5", ".pkl", ".pt", ".pth", ".parquet", ".cache"),
    *(".db", ".ini", ".lnk", ".url", ".identifier", ".xmp", ".aae", ".thm", ".md5", ".sha256"),
    *(".py", ".ipynb", ".sh", ".zip", ".tar", ".gz", ".tgz", ".7z", ".rar"),
    *(".mp4", ".mov", ".avi", ".mkv", ".webm", ".mp3", ".wav"),
}
_SIDECAR_SUFFIXES = {
    # Overviews, masks and statistics. The first two are TIFFs, and would load as more samples.
    *(".ovr", ".msk", ".aux", ".rrd", ".enp", ".stx", ".sta", ".clr", ".vrt"),
    # World files
    *(".wld", ".tfw", ".tfwx", ".tifw", ".tiffw", ".pgw", ".pgwx", ".pngw", ".jgw", ".jgwx"),
    *(".jpw", ".jpgw", ".jpegw", ".j2w", ".jp2w", ".bpw", ".bmpw", ".gfw", ".gifw", ".blw"),
    # Projections and sensor models
    *(".prj", ".qpj", ".wkt", ".tab", ".points", ".gcp", ".rpb", ".rpc", ".imd", ".til", ".geom"),
    # Outlines and styles
    *(".geojson", ".topojson", ".gml", ".kml", ".kmz", ".gpkg", ".roi", ".qml", ".qmd", ".sld"),
    *(".shp", ".shx", ".dbf", ".cpg", ".sbn", ".sbx", ".qix", ".lyr", ".lyrx", ".qgs", ".qgz"),
}


def is_litter(entry: Path) -> bool:
    """Whether a file or folder is hidden, or was left by the system."""
    return entry.name.startswith(".") or entry.name.lower() in _SYSTEM_NAMES


def may_be_image(file: Path) -> bool:
    suffix = file.suffix.lower()
    if suffix == ".hdr":
        return _is_radiance_picture(file)
    is_other = (
        suffix in _OTHER_SUFFIXES or suffix in _SIDECAR_SUFFIXES
    ) and not file.name.lower().endswith(NIFTI_SUFFIXES)
    return not is_other and file.name.lower() not in _DOCUMENT_NAMES


def _is_radiance_picture(file: Path) -> bool:
    """These share their extension with the text headers of ENVI and ESRI."""
    if not (file.is_file() and os.access(file, os.R_OK)):
        return False
    with file.open("rb") as stream:
        return stream.read(2) == b"#?"
