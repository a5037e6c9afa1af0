"""A fitted model as one torch module, from raw samples to scores."""

import copy
from typing import Any

import numpy as np
import torch

from .._pixels.modules import ChannelScaling, own_tensor
from .._runtime.device import needs_float64, to_numpy, torch_dtype
from .._runtime.memory import HOST, require_memory
from .._runtime.products import int8_steps
from ..design._design import Design
from ..design._kernels import kernel_from_sums
from ..nuisances._penalty import PenalisedFeatures, as_matrix

_KERNELS = ("linear", "rbf", "laplacian", "poly")


class LinearHead(torch.nn.Module):
    def __init__(self, predictor: Any, dtype: torch.dtype) -> None:
        super().__init__()
        weight, bias = predictor.coefficients()[:, 0].T, predictor.intercepts[-1]
        self.weight = torch.nn.Parameter(own_tensor(weight, dtype), requires_grad=False)
        self.bias = torch.nn.Parameter(own_tensor(bias, dtype), requires_grad=False)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.linear(features.to(self.weight.dtype), self.weight, self.bias)


class KernelHead(torch.nn.Module):
    """Holds the training samples' features. It sums in float64, since dual terms cancel."""

    training_features: torch.Tensor
    directions: torch.Tensor | None
    projections: torch.Tensor
    squares: torch.Tensor
    origin: torch.Tensor
    alpha: torch.Tensor
    bias: torch.Tensor

    def __init__(self, predictor: Any) -> None:
        super().__init__()
        design, training = predictor.design, predictor.training_features()
        self.settings = design.kernel, design.gamma, design.degree, design.coef0
        dtype = torch_dtype(training.dtype)
        n_bytes = 2 * len(training) * training.n_columns * dtype.itemsize
        require_memory(n_bytes, HOST, "The module's training features", "Use kernel='linear'.")
        blocks = [block.to(dtype).cpu() for _, block in training.blocks(slice(None))]
        self.int8_widths = [block.shape[1] for block in blocks] * training.int8
        origin = np.zeros(training.n_columns) if training.origin is None else training.origin
        self.register_buffer("training_features", torch.cat(blocks, dim=1))
        # Under a penalty, the kernel lacks the products of the projections on these directions.
        directions = np.zeros((0, training.n_columns))
        if isinstance(training, PenalisedFeatures):
            differences = as_matrix(training, training.differences).dense(
                np.arange(len(training.whitener))
            )
            directions = training.whitener.T @ to_numpy(differences)
        self.register_buffer(
            "directions", own_tensor(directions, dtype) if len(directions) else None
        )
        projections = self.training_features @ own_tensor(directions, dtype).T
        self.register_buffer("projections", projections)
        self.register_buffer(
            "squares", self.training_features.square().sum(1) - projections.square().sum(1)
        )
        self.register_buffer("origin", own_tensor(origin, dtype))
        self.register_buffer("alpha", own_tensor(predictor.path[:, -1], torch.float64))
        self.register_buffer("bias", own_tensor(predictor.intercepts[-1], torch.float64))

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        new, old = features.to(self.origin.dtype) - self.origin, self.training_features
        if self.int8_widths:
            new = torch.cat([*map(_rounded, new.split(self.int8_widths, dim=1))], dim=1)
        is_l1 = self.settings[0] == "laplacian"
        sums = (new[:, None] - old).abs().sum(dim=2) if is_l1 else new @ old.T
        squares = (new * new).sum(dim=1)
        if self.directions is not None:
            own = new @ self.directions.T
            sums, squares = sums - own @ self.projections.T, squares - (own * own).sum(dim=1)
        kernel = kernel_from_sums(sums, squares, self.squares, *self.settings)
        return kernel.to(self.alpha.dtype) @ self.alpha + self.bias


class ExportedModel(torch.nn.Module):
    """The weighted sum of its members. `is_flat` drops the axis of a single output."""

    weights: torch.Tensor

    def __init__(self, members: Any, is_flat: bool) -> None:
        super().__init__()
        steps = [steps_as_module(at.design, "to_torch", _KERNELS) for _, at in members]
        self.is_flat, self.members = is_flat, torch.nn.ModuleList(steps)
        self.is_wide = any(_needs_wide_scores(predictor) for _, predictor in members)
        for chain, (_, predictor) in zip(steps, members, strict=True):
            is_linear, has_features = predictor.design.kernel == "linear", predictor.design.source
            is_double = not has_features and predictor.coefficients().dtype == np.float64
            dtype = torch.float64 if is_double or self.is_wide else torch.float32
            chain.append(LinearHead(predictor, dtype) if is_linear else KernelHead(predictor))
        self.register_buffer("weights", own_tensor([w for w, _ in members], dtype))

    def forward(self, samples: torch.Tensor) -> torch.Tensor:
        dtype = torch.float64 if samples.dtype == torch.float64 else torch.float32
        parts = (member(samples.to(dtype)) for member in self.members)
        scores: Any = sum(self.weights[index] * part for index, part in enumerate(parts))
        scores = scores[:, 0] if self.is_flat else scores
        return scores if self.is_wide else scores.to(dtype)


def steps_as_module(design: Design, method: str, kernels: tuple[str, ...]) -> torch.nn.Sequential:
    """All that comes before the kernel, for the estimator's `method`."""

    def refuse(name: str, step: Any, need: str) -> ValueError:
        what = getattr(step, "__name__", repr(step) if type(step) is str else type(step).__name__)
        return ValueError(f"{method} does not support {name}={what}. It needs {need} there.")

    if design.kernel_kind not in kernels:
        raise refuse("kernel", design.kernel, f"one of {kernels}")
    modules = torch.nn.Sequential(ChannelScaling(design.channels, scale=False))
    for name in ("preprocess", "features"):
        if (step := getattr(design, name)) is not None:
            if (module := design.step(step).to_torch(exportable=method == "to_torch")) is None:
                raise refuse(name, step, "a step with a to_torch method")
            # A copy, so that moving or training the module cannot change the estimator.
            modules.append(copy.deepcopy(module) if method == "to_torch" else module)
    return modules.append(torch.nn.Flatten())


def _rounded(block: torch.Tensor) -> torch.Tensor:
    """As `Int8Block` rounds. The gradient passes straight through."""
    steps = int8_steps(block.detach())[:, None]
    return block + ((block / steps).round() * steps - block).detach()


def _needs_wide_scores(predictor: Any) -> bool:
    """Whether float32 would lose what the features add to the intercept, as with timestamps."""
    intercept, coefficients = np.abs(predictor.intercepts[-1]), predictor.coefficients()
    return needs_float64(coefficients) or intercept.max() > 100 * np.linalg.norm(coefficients)
