"""A fitted model as one torch module, from raw samples to scores, probabilities or novelty."""

import copy
from functools import reduce
from typing import Any

import numpy as np
import torch

from .._pixels.modules import ChannelScaling, own_tensor
from .._runtime.device import needs_float64, to_numpy, torch_dtype
from .._runtime.memory import HOST, require_memory
from .._runtime.products import int8_steps
from ..design._design import Design
from ..design._kernels import kernel_from_sums
from ..novelty._region import Distance
from ..novelty._sketch import folded, signs
from ..nuisances._penalty import PenalisedFeatures, as_matrix

_KERNELS = ("linear", "rbf", "laplacian", "poly")
_PROBE_ROWS, _MOST_ROUNDING = 8, 5e-5
_FLOAT32_ROUNDING = 2**-24


class LinearHead(torch.nn.Module):
    def __init__(self, predictor: Any, dtype: torch.dtype) -> None:
        super().__init__()
        weight, bias = predictor.coefficients()[:, 0].T, predictor.intercepts[-1]
        self.weight = torch.nn.Parameter(own_tensor(weight, dtype), requires_grad=False)
        self.bias = torch.nn.Parameter(own_tensor(bias, dtype), requires_grad=False)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.linear(features.to(self.weight.dtype), self.weight, self.bias)


class KernelHead(torch.nn.Module):
    """Holds the training features. Dual terms cancel, so `usual` kernel values come off first."""

    training_features: torch.Tensor
    directions: torch.Tensor | None
    projections: torch.Tensor
    squares: torch.Tensor
    origin: torch.Tensor
    usual: torch.Tensor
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
        usual = self._kernel(self.origin[None]).double()
        alpha = own_tensor(predictor.path[:, -1], torch.float64)
        self.register_buffer("usual", usual)
        self.register_buffer("alpha", alpha)
        self.register_buffer(
            "bias", usual[0] @ alpha + own_tensor(predictor.intercepts[-1], torch.float64)
        )
        # Some devices have no float64, so it is kept only where it makes a difference.
        probe = self.training_features[:: -(-len(training) // _PROBE_ROWS)] + self.origin
        exact, narrow = self(probe), copy.deepcopy(self).float()(probe)
        if (narrow - exact).abs().max() <= _MOST_ROUNDING * (exact - exact.mean(dim=0)).abs().max():
            self.float()

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return (self._kernel(features).to(self.alpha.dtype) - self.usual) @ self.alpha + self.bias

    def _kernel(self, features: torch.Tensor) -> torch.Tensor:
        new, old = features.to(self.origin.dtype) - self.origin, self.training_features
        if self.int8_widths:
            new = torch.cat([*map(_rounded, new.split(self.int8_widths, dim=1))], dim=1)
        is_l1 = self.settings[0] == "laplacian"
        sums = (new[:, None] - old).abs().sum(dim=2) if is_l1 else new @ old.T
        squares = (new * new).sum(dim=1)
        if self.directions is not None:
            own = new @ self.directions.T
            sums, squares = sums - own @ self.projections.T, squares - (own * own).sum(dim=1)
        return kernel_from_sums(sums, squares, self.squares, *self.settings)


class Member(torch.nn.Module):
    """Gives a member's share of the scores and, if it `measures`, of the distance."""

    weight: torch.Tensor
    signs: torch.Tensor

    def __init__(self, weight: Any, predictor: Any, is_wide: bool, measures: bool) -> None:
        super().__init__()
        design, self.share = predictor.design, float(np.mean(weight))
        self.steps = steps_as_module(design, "to_torch", _KERNELS)
        is_double = not design.source and predictor.coefficients().dtype == np.float64
        dtype = torch.float64 if is_double or is_wide else torch.float32
        is_linear = design.kernel == "linear"
        self.head = LinearHead(predictor, dtype) if is_linear else KernelHead(predictor)
        self.register_buffer("weight", own_tensor(weight, self.head.bias.dtype))
        self.distance = None
        if measures and predictor.region:
            self.distance = Distance(predictor.region).to(self.head.bias.dtype)
            n_columns = len(
                predictor.coefficients() if is_linear else self.head.get_buffer("origin")
            )
            self.register_buffer("signs", own_tensor(signs(n_columns), self.head.bias.dtype))

    def forward(self, samples: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        scores = self.weight * self.head(features := self.steps(samples))
        if self.distance is None:
            return scores, 0 * scores[:, 0]
        sketches = folded(features.to(self.signs.dtype) * self.signs, 0, len(self.distance.origin))
        return scores, self.share * self.distance(sketches)


class ExportedModel(torch.nn.Module):
    """The sum of its members, as each `output`. `is_flat` drops the axis of a single score."""

    def __init__(self, members: Any, is_flat: bool, output: Any, link: Any, novelty: Any) -> None:
        super().__init__()
        self.is_flat, self.output = is_flat, output
        self.link, self.novelty = link, novelty and novelty.float()
        for _, predictor in members:
            _check_kernel(predictor.design, "to_torch", _KERNELS)
        self.is_wide = any(_needs_wide_scores(predictor) for _, predictor in members)
        settings = self.is_wide, novelty is not None
        self.members = torch.nn.ModuleList(Member(w, at, *settings) for w, at in members)
        self.is_table_with_offset = _is_table_with_offset(members[0][1])

    @property
    def reads_wide(self) -> bool:
        return self.is_table_with_offset or any(
            isinstance(part, ChannelScaling) and part.is_wide for part in self.modules()
        )

    def forward(self, samples: torch.Tensor) -> Any:
        dtype = torch.float64 if samples.dtype == torch.float64 else torch.float32
        samples = samples.to(torch.float64 if self.reads_wide else dtype)
        parts = zip(*(member(samples) for member in self.members), strict=True)
        scores, distances = (reduce(torch.add, own) for own in parts)
        results: dict[str, Any] = {"scores": scores}
        if self.link:
            # ONNX Runtime has no softplus in float64.
            results["probabilities"] = self.link(scores.float()).to(dtype)
        if self.novelty:
            results["novelty"] = self.novelty(distances.to(self.novelty.knots.dtype), scores).to(
                dtype
            )
        scores = scores[:, 0] if self.is_flat else scores
        results["scores"] = scores if self.is_wide else scores.to(dtype)
        if isinstance(self.output, str):
            return results[self.output]
        return tuple(results[name] for name in self.output)


def steps_as_module(design: Design, method: str, kernels: tuple[str, ...]) -> torch.nn.Sequential:
    """All that comes before the kernel, for the estimator's `method`."""

    _check_kernel(design, method, kernels)
    modules = torch.nn.Sequential(ChannelScaling(design.channels, scale=False))
    for name in ("preprocess", "features"):
        if (step := getattr(design, name)) is not None:
            if (module := design.step(step).to_torch(exportable=method == "to_torch")) is None:
                raise _refusal(method, name, step, "a step with a to_torch method")
            # A copy, so that moving or training the module cannot change the estimator.
            modules.append(copy.deepcopy(module) if method == "to_torch" else module)
    return modules.append(torch.nn.Flatten())


def _check_kernel(design: Design, method: str, kernels: tuple[str, ...]) -> None:
    if design.kernel_kind not in kernels:
        raise _refusal(method, "kernel", design.kernel, f"one of {kernels}")


def _refusal(method: str, name: str, step: Any, need: str) -> ValueError:
    what = getattr(step, "__name__", repr(step) if type(step) is str else type(step).__name__)
    return ValueError(f"{method} does not support {name}={what}. It needs {need} there.")


def _rounded(block: torch.Tensor) -> torch.Tensor:
    """As `Int8Block` rounds. The gradient passes straight through."""
    steps = int8_steps(block.detach())[:, None]
    return block + ((block / steps).round() * steps - block).detach()


def _is_table_with_offset(predictor: Any) -> bool:
    """Whether float32 would round off how the rows differ, as with a column of timestamps."""
    design, region = predictor.design, predictor.region
    if design.source or design.channels or not region:
        return False
    return bool(
        _FLOAT32_ROUNDING * np.abs(region["origin"]).max() > _MOST_ROUNDING * region["unit"]
    )


def _needs_wide_scores(predictor: Any) -> bool:
    """Whether float32 would lose what the features add to the intercept, as with timestamps."""
    intercept, coefficients = np.abs(predictor.intercepts[-1]), predictor.coefficients()
    return needs_float64(coefficients) or intercept.max() > 100 * np.linalg.norm(coefficients)
