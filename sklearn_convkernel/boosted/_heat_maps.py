"""Heat maps: a score's gradient times each pixel's distance from its channel's mean.

To first order, that is how far the score would fall if the pixel were missing.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy.ndimage import gaussian_filter

from .._pixels.images import channels_first
from .._runtime.device import float_dtype, needs_float64, to_numpy, to_tensor, torch_dtype
from .._runtime.memory import HOST, require_memory, spans
from .._runtime.precision import full_precision
from .._runtime.products import Int8Block, add_inner_products, squared_lengths
from .._runtime.progress import progress
from .._sklearn.steps import unfrozen
from ..design._design import Design
from ..design._kernels import kernel_from_sums
from ..export._model import steps_as_module
from ._predictor import Members, Predictor

# From some rows and their outputs to the scores to be explained, as weights (rows, maps, outputs).
Choose = Callable[[slice, np.ndarray], np.ndarray]

# The maps are smoothed over this share of each side.
_SMOOTHING = 1 / 48
# A source's module may keep its activations for the backward pass.
_IMAGES_AT_ONCE = 32


def heat_maps(members: Members, samples: np.ndarray, choose: Choose, n_maps: int) -> np.ndarray:
    """Of shape (samples, maps, height, width)."""
    design, dtype = members[0][1].design, float_dtype(samples)
    device, layout = design.device, design.image_layout
    # Autograd's own threads would have no CUDA context yet.
    one_thread = torch.autograd.set_multithreading_enabled(False)
    with one_thread, full_precision(device), torch.inference_mode(False), torch.enable_grad():
        branches = [(weight, member, _extractor(member)) for weight, member in members]
        if samples.ndim == 2 and layout[0] is None:
            raise ValueError("explain needs images, and X is a table. Fit the model on images.")
        shape = len(samples), n_maps, *channels_first(samples, *layout).shape[2:]
        require_memory(16 * math.prod(shape), HOST, "The heat maps", "Pass fewer images.")
        maps, chunks = np.zeros(shape), spans(len(samples), _IMAGES_AT_ONCE)
        for rows in progress(chunks, "Heat maps", design.settings["verbose"]):
            pixels = to_tensor(samples[rows], device, dtype).detach().requires_grad_()
            features = [(weight, member, steps(pixels)) for weight, member, steps in branches]
            passes = [(w, own, *_linearize(member, own.detach())) for w, member, own in features]
            outputs = np.sum([weight * scores for weight, _, scores, _ in passes], axis=0)
            deviations = _deviations(samples[rows], design)
            for index, chosen in enumerate(choose(rows, outputs).swapaxes(0, 1)):
                for weight, own, _, gradient_of in passes:
                    slopes = gradient_of(to_tensor(weight * chosen, device, np.float64))
                    # The targets' unit may be beyond the features' dtype.
                    unit = float(slopes.abs().max()) or 1.0
                    slopes = (slopes / unit).to(own.dtype)
                    [gradient] = torch.autograd.grad(own, pixels, slopes, retain_graph=True)
                    evidence = channels_first(to_numpy(gradient) * deviations, *layout)
                    maps[rows, index] += unit * evidence.sum(axis=1, dtype=float)
    maps = gaussian_filter(maps, np.multiply(_SMOOTHING, shape[2:]), axes=(2, 3))
    return maps if needs_float64(maps.reshape(-1, 1)) else maps.astype(dtype)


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


def _deviations(samples: np.ndarray, design: Design) -> np.ndarray:
    """From the channel means of the estimator or its first step. A missing pixel has none."""
    images, step = samples.astype(float_dtype(samples), order="C"), unfrozen(design.first_step)
    if design.channels:
        images -= design.channels["mean"]
    elif getattr(step, "channels_", None):
        step._as_measured(images)[:] -= step.channels_["mean"]
    return np.nan_to_num(images, copy=False)
