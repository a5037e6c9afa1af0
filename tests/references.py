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
    return last_activations(image, layout, banks, [0] * len(banks)).mean(axis=(1, 2))


def last_activations(image, layout, banks, offsets):
    banks, offsets = iter(banks), iter(offsets)
    for step in layout:
        channels, height, width = image.shape
        if step == "pool":
            even = np.pad(image, [(0, 0), (0, height % 2), (0, width % 2)])
            image = even.reshape(channels, even.shape[1] // 2, 2, -1, 2).mean(axis=(2, 4))
        elif step in ("blur", "stride"):
            image = image[:, ::2, ::2] if step == "stride" else image
            taps = np.outer([1, 3, 3, 1], [1, 3, 3, 1])[None] / 64
            blurred = correlate(np.pad(image, [(0, 0), (1, 2), (1, 2)]), taps, "valid", "direct")
            image = blurred[:, ::2, ::2]
        else:
            padded = np.pad(image, [(0, 0), (1, 1), (1, 1)])
            sums = [correlate(padded, taps, "valid", "direct")[0] for taps in next(banks)]
            image = np.maximum(sums + np.reshape(next(offsets), (-1, 1, 1)), 0)
    return image


def zca_matrix(rows, regularization):
    variances, axes = np.linalg.eigh(np.cov(rows.T))
    return axes * (variances + regularization * variances.mean()) ** -0.5 @ axes.T


KERNEL_ACTIVATIONS = {
    "gaussian": lambda r: np.exp(r - 1),
    "relu": lambda r: (np.sqrt(1 - r**2) + r * (np.pi - np.arccos(r))) / np.pi,
}


def myrtle_kernel(x, y, layout, activation):
    """The kernel of two (c, h, w) images before it is normalised, carrying all of K(x, x) along."""

    def convolve(k):
        padded, (h, w, u, v) = np.pad(k, 1), k.shape
        return sum(padded[a : a + h, b : b + w, a : a + u, b : b + v] for a, b in np.ndindex(3, 3))

    def activate(k, left, right):
        norms = np.sqrt(np.einsum("ijij,klkl->ijkl", left, right))
        cosines = np.divide(k, norms, out=np.zeros_like(k), where=norms > 0)
        return norms * KERNEL_ACTIVATIONS[activation](cosines.clip(-1, 1))

    def pool(k):
        even = np.pad(k, [(0, side % 2) for side in k.shape])
        return even.reshape([n for side in even.shape for n in (side // 2, 2)]).mean((1, 3, 5, 7))

    xx, xy, yy = (np.einsum("cij,ckl->ijkl", a, b) for a, b in ((x, x), (x, y), (y, y)))
    for step in layout:
        if step == "pool":
            xx, xy, yy = pool(xx), pool(xy), pool(yy)
        else:
            xx, xy, yy = convolve(xx), convolve(xy), convolve(yy)
            xx, xy, yy = activate(xx, xx, xx), activate(xy, xx, yy), activate(yy, yy, yy)
    return xy.mean()


def myrtle_gram(images, layout, activation, bias=0, invariance=None):
    def views(image):
        if invariance == "dihedral":
            return [
                np.rot90(v, turns, (1, 2)) for v in (image, image[..., ::-1]) for turns in range(4)
            ]
        return [image, image[..., ::-1]] if invariance else [image]

    constant = np.full_like(images[:, :1], bias * np.sqrt(np.mean(images**2)))
    seen = [views(image) for image in np.concatenate([images, constant], axis=1)]
    gram = np.array(
        [
            [sum(myrtle_kernel(a, b, layout, activation) for a in x for b in y) for y in seen]
            for x in seen
        ]
    )
    return gram / np.sqrt(np.outer(gram.diagonal(), gram.diagonal()))
