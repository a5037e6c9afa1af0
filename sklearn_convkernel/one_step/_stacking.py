"""Weighing a pretrained member against our own, on the rows that both have held out."""

from typing import Any

import numpy as np
from sklearn.base import clone

from ..pretrained._features import PretrainedFeatures
from ..pretrained._networks import load_network
from ..training._set import HeldOut, TrainingSet

# A member is dropped under the first weight and, unless it adds this many standard errors to the
# other, under the second. Where few rows cannot tell two like members apart, their mean is safest.
_LEAST_WEIGHT, _LEAST_UNPROVEN_WEIGHT = 0.03, 1 / 3
_STANDARD_ERRORS = 2


def pretrained_step(pretrained: Any) -> PretrainedFeatures | None:
    """Fails now, and not after the other member's fit, if the network cannot be loaded."""
    if pretrained is None:
        return None
    is_step = isinstance(pretrained, PretrainedFeatures)
    step = clone(pretrained) if is_step else PretrainedFeatures(pretrained)
    load_network(step.network)
    return step


def stack(data: TrainingSet, own: HeldOut | None, guest: HeldOut | None) -> tuple[Any, Any]:
    """The guest's weight, one for each of a regressor's targets, and the sum's held-out outputs."""
    if own is None or guest is None:
        return (0.5 if own is guest else float(own is None)), own or guest
    _, *places = np.intersect1d(own.rows, guest.rows, return_indices=True)
    own, guest = own.at(places[0]), guest.at(places[1])
    rows, centre = own.fair().rows, np.average(data.targets, axis=0, weights=data.weights)
    columns = np.stack([data.targets[rows], own.fair().outputs, guest.fair().outputs]) - centre
    columns *= np.sqrt(data.calibration_weights()[rows, None])
    tasks = [columns] if data.is_classification else np.split(columns, columns.shape[2], axis=2)
    shares = [_guest_weight(*task / (np.abs(task).max() or 1)) for task in tasks]
    share = np.array(shares) if shares[1:] else shares[0]
    if own.distances is not None and guest.distances is not None:
        own = own._replace(
            distances=own.distances + np.mean(share) * (guest.distances - own.distances)
        )
    return share, own._replace(outputs=(1 - share) * own.outputs + share * guest.outputs)


def _guest_weight(targets: np.ndarray, own: np.ndarray, guest: np.ndarray) -> float:
    """That of the mixture with the least squared error, unless one member is not worth its time."""
    weight = float(np.clip(_slope(targets - own, guest - own), 0, 1))
    minor, major = (guest, own) if weight < 0.5 else (own, guest)
    # Each row's evidence that the minor member explains what the major one, at any scale, leaves.
    left, added = (at - _slope(at, major) * major for at in (targets, minor))
    evidence = (left * added).sum(axis=1)
    is_proven = evidence.sum() > _STANDARD_ERRORS * np.linalg.norm(evidence)
    least = _LEAST_WEIGHT if is_proven else _LEAST_UNPROVEN_WEIGHT
    return weight if min(weight, 1 - weight) >= least else float(round(weight))


def _slope(response: np.ndarray, regressor: np.ndarray) -> float:
    return float(np.vdot(response, regressor) / (np.vdot(regressor, regressor) or 1))
