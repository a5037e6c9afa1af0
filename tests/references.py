"""Slow, obvious float64 versions of the mathematics, written from the definitions."""

import numpy as np
from scipy.linalg import expm
from scipy.signal import correlate


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def phi(gram, time):
    """K^-1 (I - exp(-t K)), read from the corner of the thesis's block exponential."""
    n = len(gram)
    block = np.block([[-time * gram, np.eye(n)], [np.zeros((n, 2 * n))]])
    return time * expm(block)[:n, n:]


def flow_predictions(gram, cross, targets, time):
    """Predictions of the flow on a kernel and targets that are centred on the training rows."""
    centring = np.eye(len(gram)) - 1 / len(gram)
    alpha = phi(centring @ gram @ centring, time) @ centring @ targets
    return (cross - gram.mean(axis=0)) @ centring @ alpha + targets.mean(axis=0)


def myrtle_network(image, layout, banks):
    """One network's output for one (c, h, w) image, before it is scaled to unit length."""
    banks = iter(banks)
    for step in layout:
        channels, height, width = image.shape
        if step == "pool":
            even = np.pad(image, [(0, 0), (0, height % 2), (0, width % 2)])
            image = even.reshape(channels, even.shape[1] // 2, 2, -1, 2).mean(axis=(2, 4))
        else:
            padded = np.pad(image, [(0, 0), (1, 1), (1, 1)])
            sums = [correlate(padded, taps, "valid", "direct")[0] for taps in next(banks)]
            image = np.sqrt(2) * np.maximum(sums, 0)
    return image.mean(axis=(1, 2))


def zca_matrix(rows, regularization):
    variances, axes = np.linalg.eigh(np.cov(rows.T))
    return axes * (variances + regularization * variances.mean()) ** -0.5 @ axes.T
