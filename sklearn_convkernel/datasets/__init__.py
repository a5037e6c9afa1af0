"""Reading images from disk."""

from ._image_folder import load_image_folder
from ._images import load_images

__all__ = ["load_image_folder", "load_images"]
