"""Error bars for regression: the held-out error, widened for samples far from the training ones."""

from typing import Any

import numpy as np
import torch

from .._runtime.device import to_numpy, to_tensor
from ..design._feature_matrix import FeatureMatrix, float64_bands
from ..training._set import HeldOut, TrainingSet

_MOST_REFERENCE_ROWS = 128
# The error bars widen past the distance that this share of the training samples stay within.
_USUAL_SHARE = 0.9


def held_out_errors(data: TrainingSet, held_out: HeldOut | None) -> np.ndarray:
    """The root mean square error of each target; with nothing held out, the targets' own spread."""
    rows, outputs = held_out or (slice(None), data.targets.mean(axis=0))
    residuals = data.targets[rows] - outputs
    # In units of the largest, the squares cannot overflow.
    unit = np.abs(residuals).max(axis=0).clip(min=np.finfo(float).tiny)
    return unit * np.sqrt(
        np.average(np.square(residuals / unit), 0, data.calibration_weights()[rows])
    )


def usual_features(features: FeatureMatrix) -> dict[str, Any]:
    """The training features' "centre", and the squared "radius" that holds most of them."""
    rows = np.arange(0, len(features), -(-len(features) // _MOST_REFERENCE_ROWS))
    means, squares = [], torch.zeros(len(rows), dtype=torch.float64, device=features.device)
    for _, block in features.blocks(rows):
        values = block.to(torch.float64)
        means.append(values.mean(dim=0))
        squares += (values - means[-1]).square_().sum(dim=1)
    centre = to_numpy(torch.cat(means)) + (0 if features.origin is None else features.origin)
    # The last factor is the leave-one-out correction.
    radius = np.quantile(to_numpy(squares), _USUAL_SHARE) * (len(rows) / max(1, len(rows) - 1)) ** 2
    return {"centre": centre.astype(features.own_dtype), "radius": float(radius)}


def widening(features: FeatureMatrix, usual: dict[str, Any]) -> np.ndarray:
    """For each sample, its distance from the centre over the 90th percentile's, and at least 1."""
    centre = usual["centre"] - (0 if features.origin is None else features.origin)
    squares = torch.zeros(len(features), dtype=torch.float64, device=features.device)
    for columns, block in features.blocks(slice(None)):
        part = to_tensor(centre[columns], features.device, np.float64)
        for band, values in float64_bands(block):
            squares[band] += (values - part).square_().sum(dim=1)
    return np.sqrt(np.maximum(1, to_numpy(squares) / (usual["radius"] or np.inf)))
