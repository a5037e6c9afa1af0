"""What a report needs of the one-step estimators: probabilities, error bars, heat maps and export.

The peer for probabilities is the same estimator inside scikit-learn's temperature scaling.
"""

import numpy as np
import torch
from common import Data, cifar_parser, load_cifar, load_sets, print_header, print_row, timed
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
    some = data.x_test[RANDOM.permutation(len(data.x_test))[:256]]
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
    wider = model.predict(shuffled.reshape(data.x_test[:200].shape), return_std=True)[1]
    print(f"{name}: 90% intervals cover {quarters}, from the lowest predictions up.", end=" ")
    print(f"With shuffled pixels they are {np.median(wider) / np.median(std):.1f} times as wide.")


def share_of_peaks_on_marks(side: int, size: int) -> float:
    """Three kinds of mark, at random places in noise."""
    marks = np.zeros((3, size, size))
    marks[0], marks[1, size // 2], marks[1, :, size // 2] = 1, 1, 1
    marks[2] = -np.maximum(np.eye(size), np.eye(size)[::-1])
    images, labels = 0.2 * RANDOM.standard_normal((500, side, side)), np.arange(500) % 3
    corners = RANDOM.integers(side - size + 1, size=(500, 2))
    for image, label, (y, x) in zip(images, labels, corners, strict=True):
        image[y : y + size, x : x + size] += marks[label]
    model = ConvKernelClassifier(nuisances=None, random_state=0).fit(images[:300], labels[:300])
    peaks = np.divmod(model.explain(images[300:]).reshape(200, -1).argmax(axis=1), side)
    return np.isin(np.column_stack(peaks) - corners[300:], range(size)).all(axis=1).mean()


def main() -> None:
    parser = cifar_parser(__doc__)
    parser.add_argument("sets", nargs="*", help="further .npz files of uint8 images (n, h, w, c)")
    parser.add_argument("--no-peer", action="store_true")
    options = parser.parse_args()
    sets = {"CIFAR-10": load_cifar(options.data).first(1280)} | load_sets(options.sets)
    for side, size in ((32, 3), (64, 5)):
        print(f"Peaks on a {size}-pixel mark of {side}: {share_of_peaks_on_marks(side, size):.1%}")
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
