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
# The held-out errors are measured in up to this many ranges of the predictions, of so many rows.
_MOST_RANGES, _ROWS_PER_RANGE = 8, 100


def fit_error_bars(data: TrainingSet, held_out: HeldOut | None) -> dict[str, Any]:
    """Each target's held-out "errors", their "curves" along the predictions, and its "range".

    With nothing held out, the errors are the targets' own spread.
    """
    rows, outputs, *_ = held_out or (slice(None), data.targets.mean(axis=0, keepdims=True))
    residuals, weights = data.targets[rows] - outputs, data.calibration_weights()[rows]
    # In units of the largest, the squares cannot overflow.
    unit = np.abs(residuals).max(axis=0).clip(min=np.finfo(float).tiny)
    squares = np.square(residuals / unit)
    errors = unit * np.sqrt(np.average(squares, 0, weights))
    limits = np.stack([data.targets.min(axis=0), data.targets.max(axis=0)])
    if (n_ranges := min(_MOST_RANGES, len(outputs) // _ROWS_PER_RANGE)) < 2:
        return {"errors": errors, "range": limits}
    curves = np.empty((len(unit), 2, n_ranges))
    for column, curve in enumerate(curves):
        for index, part in enumerate(np.array_split(outputs[:, column].argsort(), n_ranges)):
            own, shares = squares[part, column], weights[part]
            # Skewed errors need more than their mean square for 1.645 deviations to cover 90%.
            ninetieth = np.quantile(own, 0.9, weights=shares, method="inverted_cdf") / 1.645**2
            spread = unit[column] * np.sqrt(max(np.average(own, weights=shares), ninetieth))
            curve[:, index] = outputs[part, column].mean(), spread
    return {"errors": errors, "range": limits, "curves": curves}


def error_bars(fitted: dict[str, Any], predictions: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """The usual error of such predictions, with the parts for unlike features and extrapolation."""
    errors, (low, high) = fitted["errors"], fitted.get("range", (-np.inf, np.inf))
    # The prediction for an unlike sample does not say which errors to expect, so it gets the worst.
    worst = fitted["curves"][:, 1].max(axis=1) if "curves" in fitted else errors
    unlike = worst * np.sqrt(np.maximum(0, factors**2 - 1))
    # A prediction beyond the training targets may be wrong by as much as it has gone beyond them.
    beyond = predictions - predictions.clip(low, high)
    if "curves" in fitted:
        pairs = zip(predictions.T, fitted["curves"], strict=True)
        errors = np.column_stack([np.interp(column, *curve) for column, curve in pairs])
    return np.hypot(errors, np.hypot(unlike, beyond))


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
