"""Where the training features lie: a Gaussian for each class, of one covariance, on their sketch.

The distance from the nearest of them tells new classes as well as that from the nearest training
samples does, and needs none of those.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from .._pixels.modules import own_tensor
from .._runtime.device import to_numpy
from ..design._feature_matrix import FeatureMatrix
from ..nuisances._penalty import PenalisedFeatures, as_matrix
from ..training._copies import row_ids
from ..training._set import HeldOut, TrainingSet
from ..training._splits import Split
from ._sketch import Sketch

_MOST_ROWS, _ENOUGH_READ_ROWS = 2048, 512
# As a share of the mean variance.
_RIDGE = 0.07
# The covariance takes in that of the changes which raise an alarm, at the least of these weights
# that leaves this share of them all. More would hide new classes.
_DRIFT_WEIGHTS, _MOST_DRIFT_ALARMS = (0, 0.03, 0.1, 0.3, 1, 3), 0.05
# One image is far at this many times the squared distance of the farthest held-out one.
_FAR = 2.5
_FEWEST_TO_CALL_FAR = 10
# Rounding alone moves the logarithm of a distance by less.
_LEAST_SPREAD = 0.05


class Distance(torch.nn.Module):
    """From sketches to the logarithm of their distance, standardised on held-out samples."""

    origin: torch.Tensor
    whitener: torch.Tensor
    centres: torch.Tensor

    def __init__(self, region: dict[str, Any]) -> None:
        super().__init__()
        self.unit, (self.mean, self.spread) = region["unit"], region["usual"]
        whitener = np.zeros((len(region["origin"]),) * 2)
        whitener[np.triu_indices(len(whitener))] = region["whitener"]
        centres = region["centres"] @ whitener
        for name, at in ("origin", region["origin"]), ("whitener", whitener), ("centres", centres):
            self.register_buffer(name, own_tensor(at, torch.float64))

    def forward(self, sketches: torch.Tensor) -> torch.Tensor:
        whitened = (sketches - self.origin) / self.unit @ self.whitener
        return (_log_distances(whitened, self.centres) - self.mean) / self.spread


class _Rows(NamedTuple):
    """Sketches and their classes, and what each nuisance added to the sketch at its `source`."""

    sketches: torch.Tensor
    classes: np.ndarray
    changes: torch.Tensor
    sources: np.ndarray

    def moments(self, rows: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        """The classes' centres, and the covariance about them."""
        values = self.sketches[rows]
        classes = torch.from_numpy(np.unique(self.classes[rows], return_inverse=True)[1])
        counts = classes.bincount()[:, None]
        centres = values.new_zeros(len(counts), values.shape[1]).index_add_(0, classes, values)
        residuals = values - centres.div_(counts)[classes]
        within = residuals.T @ residuals / len(rows)
        within.diagonal().add_(_RIDGE)
        return centres, within

    def drift(self, rows: np.ndarray, is_used: np.ndarray) -> torch.Tensor:
        changes = self.changes[is_used & np.isin(self.sources, rows)]
        return changes.T @ changes / max(1, len(changes))


def fit_region(
    sketch: Sketch, data: TrainingSet, held_out: HeldOut
) -> tuple[dict[str, Any] | None, HeldOut]:
    """The region, and `held_out` with the distances of its rows, or of many of them."""
    order = np.random.RandomState(data.seed).permutation(len(data))
    tested = order[np.isin(order, held_out.rows)][: _MOST_ROWS // (1 + (len(data) > _MOST_ROWS))]
    rows = np.arange(len(data))
    rows = rows[sketch.is_read] if sketch.is_read.sum() >= _ENOUGH_READ_ROWS else rows
    if len(rows) > _MOST_ROWS:
        rows = rows[replace(data, y=data.y[rows]).sample_rows(_MOST_ROWS // 2, data.seed)]
    rows = np.union1d(tested, rows)
    splits = [
        (np.flatnonzero(np.isin(rows, train)), rows.searchsorted(np.intersect1d(held, tested)))
        for train, held in data.leak_free_splits()
    ]
    if not (splits := [split for split in splits if all(map(len, split))]):
        return None, held_out
    sketches = sketch.of(rows)
    origin = sketches.mean(dim=0)
    # In units of the largest, the squares cannot overflow.
    peak = float((sketches - origin).abs().max()) or 1.0
    unit = peak * (float(((sketches - origin) / peak).square().mean().sqrt()) or 1.0)
    changes, sources = _changes(sketch.features, rows, sketches)
    classes = row_ids(data.y[rows]) if data.stratifies else np.zeros(len(rows), int)
    known = _Rows((sketches - origin) / unit, classes, changes / unit, sources)

    moments, is_used = [known.moments(train) for train, _ in splits], np.zeros(len(sources), bool)
    for weight in _DRIFT_WEIGHTS:
        whiteners = [
            _whitener(within + weight * known.drift(train, is_used))
            for (train, _), (_, within) in zip(splits, moments, strict=True)
        ]
        logs, changed = _cross_fit(known, splits, moments, whiteners)
        alarms = changed > np.nanquantile(logs, 0.99)
        if alarms.sum() <= _MOST_DRIFT_ALARMS * np.sum(~np.isnan(changed)):
            break
        is_used = is_used if weight else alarms
    # One covariance of all the rows would put new samples nearer than the held-out ones were.
    precision = torch.stack([own @ own.T for own in whiteners]).mean(dim=0)
    whitener, centres = _whitener(precision.inverse()), known.moments(np.arange(len(rows)))[0]
    mean, spread = float(np.nanmean(logs)), max(float(np.nanstd(logs)), _LEAST_SPREAD)
    # The farthest of a few samples says little of the next ones.
    count = np.count_nonzero(~np.isnan(logs))
    edge = float(np.nanmax(np.append(logs, changed)) - mean) / spread + 4 / math.sqrt(count)
    # Nor do they speak for classes that could not be held out.
    edge = edge if count >= _FEWEST_TO_CALL_FAR * max(1, len(held_out.unfair_rows)) else math.inf
    region = {
        "origin": to_numpy(origin),
        "unit": unit,
        "centres": to_numpy(centres).astype(np.float32),
        "whitener": to_numpy(whitener)[np.triu_indices(len(origin))].astype(np.float16),
        "usual": (mean, spread),
        "limits": np.array([edge, edge + math.log(_FAR) / spread]),
    }
    distances = np.full(len(data), np.nan)
    distances[rows] = (logs - mean) / spread
    return region, held_out._replace(distances=distances[held_out.rows])


def with_centres_of(region: Any, other: Any) -> Any:
    """Either may be None."""
    if not (region and other):
        return region
    sketches = other["origin"] + other["unit"] * other["centres"].astype(float)
    added = (sketches - region["origin"]) / region["unit"]
    return region | {"centres": np.vstack([region["centres"], added], dtype=np.float32)}


def _changes(
    features: FeatureMatrix, rows: np.ndarray, like: torch.Tensor
) -> tuple[torch.Tensor, np.ndarray]:
    """The sketches of the penalised differences of `rows`, and their places among those."""
    if not isinstance(features, PenalisedFeatures) or features.sources is None:
        return like[:0], rows[:0]
    pairs = np.flatnonzero(features.whitener.any(axis=1) & np.isin(features.sources, rows))
    if not len(pairs):
        return like[:0], rows[:0]
    differences = as_matrix(features, features.differences)
    return Sketch(differences).of(pairs), rows.searchsorted(features.sources[pairs])


def _cross_fit(
    known: _Rows, splits: Sequence[Split], moments: Sequence[Any], whiteners: list[torch.Tensor]
) -> tuple[np.ndarray, np.ndarray]:
    """The held-out distances of the rows and of the changed ones, or NaN."""
    logs, changed = (np.full(len(at), np.nan) for at in (known.classes, known.sources))
    for (_, held), (centres, _), whitener in zip(splits, moments, whiteners, strict=True):
        pairs = np.flatnonzero(np.isin(known.sources, held))
        moved = known.sketches[known.sources[pairs]] + known.changes[pairs]
        whitened = torch.cat([known.sketches[held], moved]) @ whitener
        own = to_numpy(_log_distances(whitened, centres @ whitener))
        logs[held], changed[pairs] = np.split(own, [len(held)])
    return logs, changed


def _whitener(covariance: torch.Tensor) -> torch.Tensor:
    factor = torch.linalg.cholesky(covariance, upper=True)
    identity = torch.eye(len(factor), dtype=factor.dtype, device=factor.device)
    return torch.linalg.solve_triangular(factor, identity, upper=True)


def _log_distances(points: torch.Tensor, centres: torch.Tensor) -> torch.Tensor:
    nearest = ((centres * centres).sum(dim=1) - 2 * points @ centres.T).amin(dim=1)
    # Without the 1, a sample that lies on a centre would be infinitely usual.
    return (1 + ((points * points).sum(dim=1) + nearest).clamp(min=0)).log()
