"""Whether a model knows how good it is and what is new: held-out scores and novelty."""

import pickle
import warnings
from typing import Any

import numpy as np
import torch
from common import Data, is_regression, one_step, print_header, print_row, small_sets, timed
from drift import KNOWN, N_IMAGES, drifted
from sklearn.metrics import r2_score, roc_auc_score

from sklearn_convkernel import ConvKernelClassifier

N_FOREIGN, BATCH = 40, 16


def resembling(images: np.ndarray, like: np.ndarray) -> np.ndarray:
    """At the size of `like`, and with its channels."""
    planes = torch.tensor(images).float().movedim(3, 1)
    planes = torch.nn.functional.interpolate(
        planes, like.shape[1:3], mode="bilinear", antialias=True
    )
    if planes.shape[1] != like.shape[3]:
        planes = planes.mean(dim=1, keepdim=True).expand(-1, like.shape[3], -1, -1)
    return planes.movedim(1, 3).round().numpy().astype(np.uint8)


def predict_in_batches(model: Any, images: np.ndarray) -> tuple[np.ndarray, int]:
    """With the number of warnings. An image that is far alone is so in a batch too."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        parts = [model.predict(images[at : at + BATCH]) for at in range(0, len(images), BATCH)]
    return np.concatenate(parts), len(caught)


def score_and_error(data: Data, y: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    """In per cent, with the standard error from a bootstrap."""
    metric = r2_score if is_regression(data) else lambda y, predicted: np.mean(y == predicted)
    draws = np.random.default_rng(0).integers(len(y), size=(200, len(y)))
    return 100 * np.array(
        [metric(y, predictions), np.std([metric(y[at], predictions[at]) for at in draws])]
    )


def assess(data: Data, others: list[Data], seed: int) -> list[float]:
    model, random = one_step(data, random_state=seed).fit(*data[:2]), np.random.default_rng(seed)
    predictions, n_warnings = predict_in_batches(model, data.x_test)
    test, error = score_and_error(data, data.y_test, predictions)
    # The held-out score has the test score's spread, on its own number of images.
    error *= np.sqrt(1 + len(data.y_test) / len(data.y_train))
    some = random.permutation(data.x_test)[: N_IMAGES // 2]
    changed = np.concatenate(drifted(some)[1 : 1 + len(KNOWN)])
    n_warnings += predict_in_batches(model, changed)[1]
    foreign = [resembling(random.permutation(at.x_test)[:N_FOREIGN], some) for at in others]
    noise = random.integers(256, size=(BATCH, *some.shape[1:]), dtype=np.uint8)
    blank = 0 * noise + noise[:, :1, :1, :1]
    kinds = data.x_test, changed, np.concatenate(foreign), np.concatenate([blank, noise])
    with warnings.catch_warnings(action="ignore"):
        alarms = [100 * np.mean(model.novelty(images) > 0.99) for images in kinds]
    cost = timed(model.novelty, some)[1] / timed(model.predict, some)[1]
    size = len(pickle.dumps(model)) / 1e6
    return [100 * model.held_out_score_, test, error, *alarms, n_warnings, cost, size]


def aurocs(model: Any, usual: np.ndarray, new: np.ndarray) -> list[float]:
    images, is_new = np.concatenate([usual, new]), np.arange(-len(usual), len(new)) >= 0
    with warnings.catch_warnings(action="ignore"):
        scores = model.novelty(images), -model.decision_function(images).max(axis=1)
    return [100 * roc_auc_score(is_new, each) for each in scores]


def without_a_class(data: Data, label: int, seed: int) -> list[float]:
    model = ConvKernelClassifier(random_state=seed).fit(*data.rows(data.y_train != label)[:2])
    random, is_new = np.random.default_rng(seed), data.y_test == label
    return aurocs(model, random.permutation(data.x_test[~is_new])[:300], data.x_test[is_new][:150])


def with_one_common_class(data: Data, common: int, seed: int) -> list[float]:
    """150 images of it and 4 of two others are learned. Then a fourth class comes."""
    random = np.random.default_rng([common, seed])
    X, y = np.concatenate(data[::2]), np.concatenate(data[1::2])
    others = random.permutation(np.setdiff1d(y, common))[:3]
    usual, *rare, new = (random.permutation(np.flatnonzero(y == at)) for at in (common, *others))
    rows = np.concatenate([usual[:150], *(at[:4] for at in rare)])
    return aurocs(
        ConvKernelClassifier(random_state=seed).fit(X[rows], y[rows]), X[usual[150:]], X[new[:60]]
    )


def main() -> None:
    sets, options = small_sets(__doc__, new_classes="leave out each class in turn instead")
    sets = {name: data for name, data in sets.items() if name != "CIFAR-10, 500"}
    if options.new_classes:
        print_header("data", "AUROC: novelty", "highest score")
        trials = [(name, without_a_class, data) for name, data in sets.items()]
        trials += [
            (f"{name}, unbalanced", with_one_common_class, sets[name])
            for name in sets
            if "steel" in name
        ]
        for name, trial, data in trials:
            rows = [trial(data, at, at % options.seeds) for at in np.unique(data.y_train)]
            print_row(name, *np.mean(rows, axis=0).round(1))
        return
    alarms = "above 0.99: test", "drifted", "other sets", "blank and noise"
    print_header("data", "held out", "test", "standard error", *alarms, "warnings", "cost", "MB")
    for name, data in sets.items():
        others = [at for at in sets.values() if at is not data]
        rows = [assess(data, others, seed) for seed in range(options.seeds)]
        print_row(name, *np.mean(rows, axis=0).round(2))
    data = sets["CIFAR-10, 1,280"].first(300)
    labels = np.random.default_rng(0).integers(10, size=(options.seeds, 300))
    fits = (ConvKernelClassifier(random_state=0).fit(data.x_train, y) for y in labels)
    print("Held-out accuracy on ten random labels:", [round(at.held_out_score_, 3) for at in fits])


if __name__ == "__main__":
    main()
