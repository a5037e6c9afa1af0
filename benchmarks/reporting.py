"""What a report needs of the one-step estimators: probabilities, error bars, heat maps and export.

The peer for probabilities is the same estimator inside scikit-learn's temperature scaling.
"""

import warnings
from typing import Any

import numpy as np
import torch
from common import Data, cifar_parser, load_cifar, load_sets, print_header, print_row, timed
from scipy.ndimage import gaussian_filter
from sklearn.calibration import CalibratedClassifierCV
from sklearn.metrics import log_loss
from small_data import is_regression

from sklearn_convkernel import ConvKernelClassifier, ConvKernelRegressor

RANDOM = np.random.default_rng(0)


def calibration_error(probabilities: np.ndarray, labels: np.ndarray) -> float:
    """The expected calibration error of the top class, in ten equal bins."""
    confidence = probabilities.max(axis=1)
    excess = confidence - (probabilities.argmax(axis=1) == labels)
    return np.abs(np.bincount(np.int64(10 * confidence).clip(0, 9), excess)).sum() / len(labels)


def score_drops(model: ConvKernelClassifier, images: np.ndarray) -> list[float]:
    """Of the predicted class, with the hottest tenth blanked, a random one, or another image's."""
    scores, maps = model.decision_function(images), model.explain(images)
    drops = []
    for heat in (maps, RANDOM.random(maps.shape), np.roll(maps, len(maps) // 2, axis=0)):
        blanked = images.astype(np.float32)
        blanked[heat >= np.quantile(heat, 0.9, axis=(1, 2), keepdims=True)] = np.nan
        with warnings.catch_warnings(action="ignore"):
            change = scores - model.decision_function(blanked)
        drops.append(change[np.arange(len(images)), scores.argmax(axis=1)].mean())
    return drops


def median_seconds(method: object, images: np.ndarray, repeats: int) -> float:
    return np.median([timed(method, images)[1] for _ in range(repeats)])


def report_classifier(name: str, data: Data, with_peer: bool) -> None:
    model = ConvKernelClassifier(nuisances=None, random_state=0).fit(data.x_train, data.y_train)
    candidates = [model]
    if with_peer:
        choices = {key: getattr(model, f"{key}_") for key in ("invariance", "windows", "whiten")}
        fixed = ConvKernelClassifier(nuisances=None, random_state=0, **choices)
        peer = CalibratedClassifierCV(fixed, method="temperature", ensemble=False)
        candidates.append(peer.fit(data.x_train, data.y_train))
    probabilities = [candidate.predict_proba(data.x_test) for candidate in candidates]
    some = data.x_test[RANDOM.permutation(len(data.x_test))[:128]]
    expected = model.decision_function(some[:16])
    error = np.abs(model.to_torch()(torch.tensor(some[:16])).numpy() - expected).max()
    drops = score_drops(model, some)
    batch, maps = (median_seconds(method, some, 1) for method in (model.predict, model.explain))
    one, one_map = (median_seconds(at, some[:1], 41) for at in (model.predict, model.explain))
    print_row(
        name,
        ", ".join(f"{calibration_error(each, data.y_test):.3f}" for each in probabilities),
        ", ".join(f"{log_loss(data.y_test, each):.3f}" for each in probabilities),
        ", ".join(f"{drop:.2f}" for drop in drops),
        f"{maps / batch:.1f}, {one_map / one:.1f}",
        f"{error / np.ptp(expected):.0e}",
        f"{1e3 * one:.1f} ({one / batch * len(some):.1f})",
    )


def report_regressor(name: str, data: Data) -> None:
    model = ConvKernelRegressor(random_state=0).fit(data.x_train, data.y_train)
    mean, std = model.predict(data.x_test, return_std=True)
    is_covered = (np.abs(mean - data.y_test) < 1.645 * std)[mean.argsort()]
    quarters = ", ".join(f"{part.mean():.1%}" for part in np.array_split(is_covered, 4))
    shuffled = RANDOM.permuted(data.x_test[:200].reshape(200, -1), axis=1)
    with warnings.catch_warnings(action="ignore"):
        wider = model.predict(shuffled.reshape(data.x_test[:200].shape), return_std=True)[1]
    print(f"{name}: 90% intervals cover {quarters}, from the lowest predictions up.", end=" ")
    print(f"With shuffled pixels they are {np.median(wider) / np.median(std):.1f} times as wide.")


def marked(textures: np.ndarray, count: int, random: np.random.Generator) -> tuple[np.ndarray, ...]:
    """Images with nothing, a bright scratch or a dark blob; their labels; and the marks."""
    images = random.choice(textures, count).astype(np.float32)
    labels, masks = np.arange(count) % 3, np.zeros(images.shape[:3], bool)
    side = images.shape[1]
    for image, label, mask in zip(images, labels, masks, strict=True):
        image[:] = np.rot90(image, random.integers(4))
        y, x = np.indices(mask.shape) - side * random.uniform(0.25, 0.75, (2, 1, 1))
        place = (x + 1j * y) * np.exp(1j * random.uniform(0, np.pi))
        scratch = (abs(place.real) < random.uniform(0.2, 0.35) * side) & (abs(place.imag) < 1)
        mask[:] = (False, scratch, abs(place) < random.uniform(0.05, 0.1) * side)[label]
        depth = (0, 1, -1)[label] * max(25, 2.5 * image.std())
        image += depth * gaussian_filter(1.0 * mask, 0.5)[..., None]
    return images.clip(0, 255).astype(np.uint8), labels, masks


def plain_gradient_maps(model: Any, images: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The gradient times the distance from the mean, slightly smoothed: the usual peer."""
    module, gradients = model.to_torch(), []
    for image, label in zip(torch.tensor(images).float(), labels, strict=True):
        gradients += torch.autograd.grad(module(image.requires_grad_()[None])[0, label], image)
    evidence = (np.stack(gradients) * (images - images.mean(axis=(0, 1, 2)))).sum(axis=3)
    return gaussian_filter(evidence, images.shape[1] / 48, axes=(1, 2))


def report_marks(name: str, data: Data, n_seeds: int) -> None:
    """Intersection over union of each mark with as many of the hottest pixels."""
    overlaps = []
    for seed in range(n_seeds):
        random = np.random.default_rng(seed)
        model = ConvKernelClassifier(random_state=seed).fit(*marked(data.x_train, 240, random)[:2])
        images, labels, masks = (
            at[np.arange(36) % 3 > 0] for at in marked(data.x_test, 36, random)
        )
        maps = np.stack([model.explain(images, labels), plain_gradient_maps(model, images, labels)])
        ranks = (-maps).reshape(2, len(masks), -1).argsort().argsort().reshape(maps.shape)
        hot = ranks < masks.sum(axis=(1, 2), keepdims=True)
        each = (hot & masks).sum(axis=(2, 3)) / (hot | masks).sum(axis=(2, 3))
        overlaps.append(each.reshape(2, -1, 2).mean(axis=1).T)
    print_row(name, *(f"{ours:.2f}, {peer:.2f}" for ours, peer in np.mean(overlaps, axis=0)))


def main() -> None:
    parser = cifar_parser(__doc__)
    parser.add_argument("sets", nargs="*", help="further .npz files of uint8 images (n, h, w, c)")
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--marks", action="store_true", help="heat maps of made-up marks instead")
    options = parser.parse_args()
    sets = {"CIFAR-10": load_cifar(options.data).first(1280)} | load_sets(options.sets)
    if options.marks:
        print_header("textures", "scratches: ours, peer", "blobs: ours, peer")
        for name, data in load_sets(options.sets).items():
            report_marks(name, data, n_seeds=3)
        return
    for name, data in sets.items():
        if is_regression(data):
            report_regressor(name, data)
    print_header(
        "data",
        "calibration error: ours, peer",
        "log loss: ours, peer",
        "score drop: hottest, random, another's",
        "a map in predictions: batch, single",
        "module's error",
        "one image, ms (in images of a batch)",
    )
    for name, data in sets.items():
        if not is_regression(data):
            report_classifier(name, data, not options.no_peer)


if __name__ == "__main__":
    main()
