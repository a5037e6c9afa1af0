"""The one place where users' data becomes validated NumPy arrays."""

import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from scipy.sparse import issparse
from sklearn.base import BaseEstimator
from sklearn.utils.validation import validate_data

from .device import to_numpy

# The stored values of these PIL modes are not grey levels or RGB.
_CODED_COLOUR_MODES = ("P", "PA", "CMYK", "YCbCr", "HSV", "LAB")


def from_containers(data: Any) -> Any:
    """Turn a tensor or a list of images into an array; leave the rest to scikit-learn."""
    if isinstance(data, torch.Tensor):
        if data.is_floating_point() and data.element_size() < 4:
            data = data.float()
        return to_numpy(data)
    if isinstance(data, torch.utils.data.Dataset | torch.utils.data.DataLoader):
        name = "loader.dataset" if isinstance(data, torch.utils.data.DataLoader) else "dataset"
        raise TypeError(
            f"A {type(data).__name__} cannot be used directly. Collect its images first, as in "
            f"X = np.stack([np.asarray(image) for image, label in {name}])."
        )
    is_sequence = isinstance(data, list | tuple) or (
        getattr(data, "dtype", None) == np.dtype(object) and data.ndim == 1
    )
    if is_sequence and len(data) and _is_array_or_image(next(iter(data))):
        return _stack([_pixels(item) for item in data])
    return data


def validate_samples(estimator: BaseEstimator, X: Any, *, reset: bool) -> np.ndarray:
    """Validate samples of any shape, and return them in that shape and in their own dtype.

    Sets or checks `n_features_in_`, the number of values in a sample, and `feature_names_in_`.
    """
    _refuse_what_only_leads_to_images(X)
    X = from_containers(X)
    if isinstance(X, list | tuple) and np.ndim(X[:1]) > 2:
        X = np.asarray(X)
    if not reset and getattr(X, "shape", None) == estimator.input_shape_ and X.ndim == 2:
        raise _other_shape(estimator, X.shape[1:], estimator.input_shape_)
    if getattr(X, "ndim", 2) <= 2:
        return _validate_rows(estimator, X, reset)
    X = np.asarray(X)
    n_values = math.prod(X.shape[1:])
    if not reset and n_values != estimator.n_features_in_:
        raise _other_shape(estimator, X.shape[1:], estimator.input_shape_)
    return _validate_rows(estimator, X.reshape(len(X), n_values), reset).reshape(X.shape)


def check_same_shape(
    estimator: BaseEstimator, shape: tuple[int, ...], fitted_shape: tuple[int, ...]
) -> None:
    if shape != fitted_shape:
        raise _other_shape(estimator, shape, fitted_shape)


def _refuse_what_only_leads_to_images(X: Any) -> None:
    if isinstance(X, Mapping) and not issparse(X):
        raise TypeError(f"X is a {type(X).__name__}. Pass the array in it, such as data.images.")
    if hasattr(X, "getbands"):
        raise TypeError("X is one image. Pass a list of images, as in [image].")
    is_list = isinstance(X, list | tuple) or getattr(X, "ndim", None) == 1
    if isinstance(next(iter(X), None) if is_list else X, str | os.PathLike):
        raise TypeError(
            "X holds text or paths, not pixels. Read image files with "
            "sklearn_convkernel.datasets.load_images(paths, size), and pass its images."
        )


def _validate_rows(estimator: BaseEstimator, X: Any, reset: bool) -> np.ndarray:
    rows = validate_data(estimator, X, reset=reset)
    # A list that holds None comes back as objects; as floats, the None is reported as NaN.
    return validate_data(estimator, X, reset=reset, dtype=float) if rows.dtype == object else rows


def _other_shape(
    estimator: BaseEstimator, shape: tuple[int, ...], fitted_shape: tuple[int, ...]
) -> ValueError:
    return ValueError(
        f"X has samples of shape {shape}, but {type(estimator).__name__} was fitted on samples of "
        f"shape {fitted_shape}. Resize or rearrange them to match; for one image, pass image[None]."
    )


def _is_array_or_image(item: Any) -> bool:
    return isinstance(item, torch.Tensor | np.ndarray) or hasattr(item, "getbands")


def _pixels(item: Any) -> np.ndarray:
    if hasattr(item, "getbands") and item.mode in _CODED_COLOUR_MODES:
        item = item.convert("RGB")
    elif hasattr(item, "getbands") and item.mode == "1":
        item = item.convert("L")
    return np.asarray(from_containers(item))


def _stack(samples: list[np.ndarray]) -> np.ndarray:
    for index, sample in enumerate(samples):
        if sample.shape != samples[0].shape:
            raise ValueError(
                f"All samples must have one shape, but sample 0 has {samples[0].shape} and sample "
                f"{index} has {sample.shape}. Resize images to one size and colour mode first."
            )
    return np.stack(samples)
