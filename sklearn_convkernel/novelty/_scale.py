"""From a sample's distance and outputs to the share of held-out samples that are more usual."""

import warnings
from typing import Any

import numpy as np
import torch

from .._pixels.modules import own_tensor
from .._runtime.device import to_numpy

_MOST_KNOTS = 128
# A foreign image can have confident outputs, so past this distance the features count twice.
_DECISIVE_DISTANCE = 1.5
_LEAST_WIDTH, _LEAST_SPREAD = 1e-6, 0.01
# From this many images on, it is no accident that most of them are past all the held-out ones.
_BATCH = 16


class Novelty(torch.nn.Module):
    """Interpolates the held-out ranks, with exponential tails so that no two samples tie."""

    knots: torch.Tensor
    widths: torch.Tensor
    rises: torch.Tensor

    def __init__(self, scale: dict[str, Any]) -> None:
        super().__init__()
        self.doubt, self.tail, knots = scale["doubt"], scale["tail"], scale["knots"]
        self.margin, self.ends = float(scale["levels"][0]), (float(knots[0]), float(knots[-1]))
        widths, rises = np.diff(knots).clip(min=_LEAST_WIDTH), np.diff(scale["levels"])
        for name, at in ("knots", knots[:-1]), ("widths", widths), ("rises", rises):
            self.register_buffer(name, own_tensor(at, torch.float64))

    def forward(self, distances: torch.Tensor, outputs: torch.Tensor) -> torch.Tensor:
        scores = _scores(distances, outputs, self.doubt)
        inside = ((scores[:, None] - self.knots) / self.widths).clamp(0, 1) @ self.rises
        below, above = (self.ends[0] - scores).clamp(min=0), (scores - self.ends[1]).clamp(min=0)
        tails = (-below / self.tail).exp() + 1 - (-above / self.tail).exp()
        return (inside + self.margin * tails).clamp(0, 1)


def fit_scale(distances: Any, outputs: np.ndarray, are_exclusive: bool | None) -> Any:
    """A classifier's outputs count too: `are_exclusive` says how they are coded, and is else None.

    None if there is nothing to tell samples by.
    """
    if distances is None and are_exclusive is None:
        return None
    distances = np.zeros(len(outputs)) if distances is None else distances
    if (is_known := ~np.isnan(distances)).sum() < 2:
        return None
    distances, known = (own_tensor(at[is_known], torch.float64) for at in (distances, outputs))
    doubt = None
    if are_exclusive is not None:
        own = _shortfall(known, are_exclusive)
        doubt = are_exclusive, float(own.mean()), max(float(own.std()), _LEAST_SPREAD)
    scores = np.sort(to_numpy(_scores(distances, known, doubt)))
    # Thresholds lie near the top, so the knots are densest there.
    ranks = np.unique(len(scores) - np.geomspace(1, len(scores), _MOST_KNOTS).round().astype(int))
    highest = scores[-max(2, len(scores) // 5) :]
    tail = max(float(np.mean(highest[1:] - highest[0])), _LEAST_SPREAD)
    levels = (ranks + 1) / (len(scores) + 1)
    return {"doubt": doubt, "knots": scores[ranks], "levels": levels, "tail": tail}


def warn_if_far(estimator: Any, distances: np.ndarray, limits: np.ndarray | None) -> None:
    """`limits` are the distances that most of a batch, and that any one sample, should be under."""
    if limits is None:
        return
    far = np.flatnonzero(distances > limits[1])
    if len(distances) >= _BATCH and np.median(distances) > limits[0]:
        subject = "Most images of X are"
    elif len(far):
        subject = f"Image {far[0]}" + (f" and {len(far) - 1:,} more are" if len(far) > 1 else " is")
    else:
        return
    warnings.warn(
        f"{subject} far outside all that {type(estimator).__name__} was fitted on, so the results "
        "say little. Check that X is prepared as it was in fit and in the same unit, or set such "
        "images aside by novelty(X).",
        stacklevel=4,
    )


def _scores(distances: torch.Tensor, outputs: torch.Tensor, doubt: Any) -> torch.Tensor:
    if doubt is None:
        return distances
    are_exclusive, mean, spread = doubt
    doubts = (_shortfall(outputs, are_exclusive).to(distances.dtype) - mean) / spread
    return distances + (distances - _DECISIVE_DISTANCE).clamp(min=0) + doubts


def _shortfall(outputs: torch.Tensor, are_exclusive: bool) -> torch.Tensor:
    """How far the chosen class, or the least certain label, stays under its code of 1."""
    sureness = outputs.amax(dim=1) if are_exclusive else outputs.abs().amin(dim=1)
    return (1 - sureness).clamp(min=0)
