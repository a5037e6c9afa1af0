"""Heat maps: integrated gradients from a blurred copy of the image, shared out by contrast.

One gradient shows only what would change the score further, which along a scratch is one point.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.ndimage import gaussian_filter

from .._pixels.axes import Axes
from .._runtime.device import float_dtype, needs_float64, to_numpy, to_tensor, torch_dtype
from .._runtime.memory import HOST, TILE_VALUES, require_memory, spans
from .._runtime.precision import full_precision
from .._runtime.products import Int8Block, add_inner_products, squared_lengths
from .._runtime.progress import progress
from .._sklearn.steps import unfrozen
from ..design._design import Design
from ..design._kernels import kernel_from_sums
from ..export._model import steps_as_module
from ._predictor import Members, Predictor

# From some rows, and a function that gives their outputs, to the scores to be explained, as weights
# (rows, maps, outputs).
Choose = Callable[[slice, Callable[[], np.ndarray]], np.ndarray]

# Gaussian deviations, as shares of each side: of the blurred copy, of the neighbourhood in which
# the pixels share their evidence, and of the last smoothing.
_BLUR, _NEIGHBOURHOOD, _SMOOTHING = 1 / 4, 1 / 14, 1 / 128
_LEAST_DEVIATION = 0.5  # in pixels
# The gradient is taken at these shares of the way from the blurred copy to the image. Nearer to
# that copy, which is unlike any training image, it says little.
_STEPS = 0.35, 0.8
# A source's module may keep its activations for the backward pass.
_IMAGES_AT_ONCE = 32


def heat_maps(members: Members, samples: np.ndarray, choose: Choose, n_maps: int) -> np.ndarray:
    """Of shape (samples, maps, *sides)."""
    design, dtype = members[0][1].design, float_dtype(samples)
    device = design.device
    # Autograd's own threads would have no CUDA context yet.
    one_thread = torch.autograd.set_multithreading_enabled(False)
    with one_thread, full_precision(device), torch.inference_mode(False), torch.enable_grad():
        branches = [(weight, member, _extractor(member)) for weight, member in members]
        if not design.has_images(samples.shape[1:]):
            raise ValueError("explain needs images, and X is a table. Fit the model on images.")
        shape = len(samples), n_maps, *(axes := design.axes(samples)).planes_shape[1:]
        require_memory(16 * math.prod(shape), HOST, "The heat maps", "Pass fewer images.")
        # The views of one volume are nearly that many images.
        at_once = 1 if axes.is_volume else min(_IMAGES_AT_ONCE, TILE_VALUES // samples[0].size)
        maps, chunks = np.zeros(shape), spans(len(samples), at_once)
        for rows in progress(chunks, "Heat maps", design.settings["verbose"]):
            images, detail, contrast = _split_detail(samples[rows], design, axes)
            weights = choose(rows, partial(_outputs, branches, images, device))
            for step in _STEPS:
                pixels = to_tensor(images - (1 - step) * detail, device, images.dtype)
                for index, gradient, unit in _gradients(branches, pixels, weights):
                    evidence = axes.planes(gradient * detail).sum(axis=1, dtype=float)
                    maps[rows, index] += unit / len(_STEPS) * evidence
            maps[rows] = _shared_out(maps[rows], contrast[:, None])
    return maps if needs_float64(maps.reshape(-1, 1)) else maps.astype(dtype)


def _outputs(branches: list[Any], images: np.ndarray, device: torch.device) -> np.ndarray:
    pixels = to_tensor(images, device, images.dtype)
    return np.sum([w * _linearize(at, steps(pixels))[0] for w, at, steps in branches], axis=0)


def _gradients(
    branches: list[Any], pixels: torch.Tensor, weights: np.ndarray
) -> Iterator[tuple[int, np.ndarray, float]]:
    """For each member and map: its number, and the gradient in a unit that its dtype can hold."""
    pixels = pixels.detach().requires_grad_()
    for weight, member, steps in branches:
        gradient_of = _linearize(member, (features := steps(pixels)).detach())[1]
        for index, chosen in enumerate(weights.swapaxes(0, 1)):
            slopes = gradient_of(to_tensor(weight * chosen, pixels.device, np.float64))
            unit = float(slopes.abs().max()) or 1.0
            slopes = (slopes / unit).to(features.dtype)
            [gradient] = torch.autograd.grad(features, pixels, slopes, retain_graph=True)
            yield index, to_numpy(gradient), unit


def _shared_out(evidence: np.ndarray, contrast: np.ndarray) -> np.ndarray:
    """Each pixel's evidence goes to its neighbours in proportion to their contrast."""
    nearby = _blurred(contrast, _NEIGHBOURHOOD)
    shares = _blurred(evidence / np.where(nearby > 0, nearby, np.inf), _NEIGHBOURHOOD)
    return _blurred(contrast * shares, _SMOOTHING)


def _blurred(planes: np.ndarray, share: float) -> np.ndarray:
    deviations = np.multiply(share, planes.shape[2:]).clip(min=_LEAST_DEVIATION)
    return gaussian_filter(planes, deviations, axes=range(2, planes.ndim))


def _extractor(predictor: Predictor) -> torch.nn.Module:
    """The steps as a module, which is kept between calls on the CPU."""
    design = predictor.design
    cache: Any = predictor.cache if design.device == HOST else {}
    if "extractor" not in cache:
        steps = steps_as_module(design, "explain", ("linear", "rbf", "poly"))
        cache["extractor"] = steps.to(design.device)
    return cache["extractor"]


def _linearize(
    predictor: Predictor, features: torch.Tensor
) -> tuple[np.ndarray, Callable[[torch.Tensor], torch.Tensor]]:
    """The outputs, and a function from weights on them to that sum's gradient for the features."""
    design, device = predictor.design, features.device
    coefficients = to_tensor(predictor.coefficients()[:, 0], device, np.float64)
    intercept = predictor.intercepts[-1]
    if design.kernel == "linear":
        outputs = features.double() @ coefficients
        return to_numpy(outputs) + intercept, lambda weights: weights @ coefficients.T

    training = predictor.training_features()
    origin = 0 if training.origin is None else to_tensor(training.origin, device, training.dtype)
    centred = features.to(torch_dtype(training.dtype)) - origin
    # The kernel's sums are bilinear, so a penalty may act on the new features alone.
    penalised = training.penalised(centred.T.clone()).T
    sums, squares = training.zeros(len(features), len(training)), training.zeros(len(training))
    for columns, block in training.signed_blocks(slice(None)):
        squares += squared_lengths(block) * (1 if columns else -1)
        if columns:
            own = penalised[:, columns]
            add_inner_products(sums, Int8Block.of(own, 0 * own[0]) if training.int8 else own, block)
    leaves = sums.requires_grad_(), (centred * penalised).sum(dim=1).requires_grad_()
    settings = design.kernel, design.gamma, design.degree, design.coef0
    outputs = kernel_from_sums(sums.clone(), leaves[1], squares, *settings).double() @ coefficients

    def gradient_of(weights: torch.Tensor) -> torch.Tensor:
        by_sum, by_square = torch.autograd.grad(
            outputs, leaves, weights, retain_graph=True, materialize_grads=True
        )
        gradient = 2 * by_square * centred.T
        training.multiply_transposed(np.arange(len(training)), by_sum.T.double(), gradient)
        return training.penalised(gradient).T

    return to_numpy(outputs) + intercept, gradient_of


def _split_detail(samples: np.ndarray, design: Design, axes: Axes) -> tuple[np.ndarray, ...]:
    """The samples as floats, what blurring takes from them, and its square over the channels.

    A missing pixel has no detail, and an outlier does not spread into the blurred copy.
    """
    images = samples.astype(np.promote_types(samples.dtype, np.float32), order="C")
    step, usual, scale = unfrozen(design.first_step), images.astype(float), np.ones(samples.shape)
    detail = usual.copy()
    if channels := design.channels or getattr(step, "channels_", None):
        measured = np.asarray if design.channels else step._as_measured
        measured(scale)[:] = channels["scale"]
        np.clip(measured(usual), channels["low"], channels["high"], out=measured(usual))
        for values in usual, detail:
            measured(values)[:] -= channels["mean"]
            values /= scale
    usual = axes.planes(np.nan_to_num(usual))
    axes.planes(detail)[:] -= (background := _blurred(usual, _BLUR))
    contrast = np.where(np.isnan(axes.planes(detail)), 0, usual - background) ** 2
    return images, np.nan_to_num(detail * scale).astype(images.dtype), contrast.sum(axis=1)
