"""From least-squares scores to probabilities, by a link that is learned on held-out scores.

A class's logit is `a * score + b * log(softplus(score))`. The first term is temperature scaling,
which suits well-separated classes. The second reads (score + 1) / 2 as the probability that least
squares estimates, which suits overlapping and rare ones. One increasing link serves all classes,
so the most probable class is the predicted one. Least squares can leave all the scores of a rare
class too low, so a class whose held-out scores show that first gets an offset.
"""

import math

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import log_expit, log_softmax
from torch.nn.functional import softplus

# The width of the softplus, in probability.
_SOFTNESS = 0.05
# With nothing held out, the scores are taken as they are.
_PLAIN_LINK = np.array([1e-3, 1.0])
_LEAST_SLOPE, _MOST_SLOPE = 1e-3, 1e3
# Pulls the link towards the plain one, as strongly as a small part of one sample.
_PRIOR_WEIGHT = 0.01
# The log likelihood that the offset of one class must gain. Among many, chance alone gives more.
_LEAST_GAIN = 3


class Link(torch.nn.Module):
    """The exponential of `log_probabilities`, from outputs (samples, outputs), for export."""

    def __init__(self, link: np.ndarray, are_labels: bool) -> None:
        super().__init__()
        self.link, self.are_labels = link.tolist(), are_labels

    def forward(self, outputs: torch.Tensor) -> torch.Tensor:
        is_paired = self.are_labels or outputs.shape[1] == 1
        scores = torch.stack([-outputs, outputs], dim=-1) if is_paired else outputs[:, None]
        bent = (scores + 1) / (2 * _SOFTNESS)
        logs = torch.where(bent < -10, bent, softplus(bent.clamp(min=-10)).log())
        chances = (self.link[0] * scores + self.link[1] * logs).softmax(dim=-1)
        return chances[..., 1] if self.are_labels else chances[:, 0]


def calibrate(
    outputs: np.ndarray, targets: np.ndarray, weights: np.ndarray, are_labels: bool, may_shift: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The link (a, b) and each column's offset, of least log loss for held-out targets of +-1.

    Columns that `are_labels` are each set against their negative, and others against each other.
    """
    n_columns, n_samples = outputs.shape[1], np.count_nonzero(weights)
    if not n_samples:
        return _PLAIN_LINK.copy(), np.zeros(n_columns)
    spread = against_the_rest if are_labels else np.asarray
    signs = spread(targets)
    shares = np.reshape(weights / weights.sum(), (-1,) + (1,) * (signs.ndim - 1))
    shares = shares * signs.shape[-1] / signs[0].size
    # As in Platt's scaling, n right answers show an error rate of about 1 / n, and not of none.
    smoothing, prior = 1 / (n_samples + 2), _PRIOR_WEIGHT / n_samples
    truth = np.where(signs > 0, 1 - smoothing, smoothing / (signs.shape[-1] - 1))
    start = np.append(_PLAIN_LINK, np.zeros(n_columns))

    def evaluate(point: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """The loss, its gradient, and the standard error of that gradient for each offset."""
        terms = _terms(scores := spread(outputs + point[2:]))
        logs, shift = log_softmax(terms @ point[:2], axis=-1), point - start
        errors = shares * ((chances := np.exp(logs)) - truth)
        slopes = point[0] + point[1] * _log_slopes(scores, terms[..., 1])
        if are_labels:
            slopes, own = slopes.sum(axis=-1), (errors[..., 1], shares[..., 0], chances[..., 1])
        else:
            own = errors, shares, chances
        by_offset = (own[0] * slopes).sum(axis=0)
        noise = np.sqrt(((own[1] * slopes) ** 2 * own[2] * (1 - own[2])).sum(axis=0))
        gradient = np.append(np.tensordot(errors, terms, signs.ndim), by_offset)
        return (
            prior * shift @ shift - np.sum(shares * truth * logs),
            gradient + 2 * prior * shift,
            noise,
        )

    def best(point: np.ndarray, reaches: np.ndarray) -> np.ndarray:
        bounds = [
            (_LEAST_SLOPE, _MOST_SLOPE),
            (0, _MOST_SLOPE),
            *zip(-reaches, reaches, strict=True),
        ]
        return minimize(
            lambda at: evaluate(at)[:2], point, jac=True, bounds=bounds, method="L-BFGS-B"
        ).x

    # The class whose offset has the steepest gradient is tried next. A rare class's gradient is
    # mirrored in that of the class that it is taken for, so one failure does not end the search.
    point, n_failures = best(start, np.zeros(n_columns)), 0
    is_tried = np.full(n_columns, not may_shift)
    n_independent = 1 / np.square(shares).sum() * signs.shape[-1] / signs[0].size
    while n_failures < 2 and not is_tried.all():
        loss, gradient, noise = evaluate(point)
        column = np.where(is_tried, -1, abs(gradient[2:]) / (noise + prior**2)).argmax()
        is_tried[column], is_free = True, (point[2:] != 0) | (np.arange(n_columns) == column)
        shifted = best(point, is_free * (1.0 if are_labels else 2.0))
        if n_independent * (loss - evaluate(shifted)[0]) > _LEAST_GAIN + math.log(n_columns):
            point = shifted
        else:
            n_failures += 1
    return point[:2], point[2:]


def log_probabilities(scores: np.ndarray, link: np.ndarray) -> np.ndarray:
    return log_softmax(_terms(scores.astype(np.float64)) @ link, axis=-1)


def against_the_rest(scores: np.ndarray) -> np.ndarray:
    """Each score as that of two alternatives, no and yes, on a new last axis."""
    return np.stack([-scores, scores], axis=-1)


def with_top(values: np.ndarray, top: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Round to `dtype`, and lower by one step any value that has come to tie with the `top` one."""
    values = values.astype(dtype)
    highest = np.take_along_axis(values, top[..., None], axis=-1)
    is_before = np.arange(values.shape[-1]) < top[..., None]
    return np.where(is_before, np.minimum(values, np.nextafter(highest, -np.inf)), values)


def _log_slopes(scores: np.ndarray, logs: np.ndarray) -> np.ndarray:
    """The derivative of the second term, whose values are `logs`."""
    bent = (scores + 1) / (2 * _SOFTNESS)
    return np.exp(log_expit(bent) - logs) / (2 * _SOFTNESS)


def _terms(scores: np.ndarray) -> np.ndarray:
    bent = (scores + 1) / (2 * _SOFTNESS)
    # Far below zero, softplus is the exponential, and would underflow.
    logs = np.where(bent < -30, bent, np.log(np.logaddexp(0, np.maximum(bent, -30))))
    return np.stack([scores, logs], axis=-1)
