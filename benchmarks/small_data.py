"""Small data sets: the one-step estimator beside a fast CNN, frozen DINOv2 and an SVC.

Our times are for fit and predict, with the pilot. The CNN trains for twice that time. Its
set-up and its predictions are free, and so is the invariance that our pilot found.
"""

from collections import defaultdict
from typing import Any

import numpy as np
from common import (
    Data,
    fit_and_call,
    is_regression,
    one_step,
    print_header,
    print_row,
    score,
    small_sets,
    timed,
)
from fast_cnn import N_VIEWS, cnn_outputs
from frozen import frozen_dinov2
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.svm import SVC, SVR

from sklearn_convkernel import (
    BoostedExpmKernelClassifier,
    BoostedExpmKernelRegressor,
    MyrtleRandomFeatures,
    ZCATransformer,
)

MODELS = ("one step", "CNN", "both", "three steps", "SVC", "DINOv2")
TIMED = ("one step", "three steps", "SVC", "DINOv2")


def compare(data: Data, n_seeds: int, with_dinov2: bool) -> tuple[dict, dict]:
    """Each model's scores and seconds, a value for each seed."""
    scores, seconds = defaultdict(list), defaultdict(list)
    booster, machine, method = (
        (BoostedExpmKernelRegressor, SVR, "predict")
        if is_regression(data)
        else (BoostedExpmKernelClassifier, SVC, "decision_function")
    )

    def run(name: str, model: Any, method: str = "predict") -> np.ndarray:
        outputs, spent = timed(fit_and_call, model, data, method)
        scores[name].append(score(outputs, data))
        seconds[name].append(spent)
        return outputs

    for seed in range(n_seeds):
        ours = run("one step", model := one_step(data, random_state=seed), method)
        budget = 2 * seconds["one step"][-1]
        theirs = cnn_outputs(*data[:3], N_VIEWS[model.invariance_], budget, seed)
        scores["CNN"].append(score(theirs, data))
        both = (
            (ours + theirs) / 2
            if is_regression(data)
            else ours / ours.std() + theirs / theirs.std()
        )
        scores["both"].append(score(both, data))
        steps = (
            ZCATransformer(),
            MyrtleRandomFeatures(random_state=seed),
            booster(random_state=seed),
        )
        run("three steps", make_pipeline(*steps))
    run("SVC", make_pipeline(FunctionTransformer(lambda x: x.reshape(len(x), -1)), machine()))
    if with_dinov2:
        run("DINOv2", frozen_dinov2(is_regression(data)))
    return scores, seconds


def main() -> None:
    sets, options = small_sets(__doc__, no_dinov2="leave the slowest rival out")
    cnn_outputs(*sets["CIFAR-10, 500"].first(200)[:3], 2, 1, 0)

    print_header("data", *MODELS, *(f"{name}, s" for name in TIMED), "one step's range")
    means = []
    for name, data in sets.items():
        scores, seconds = compare(data, options.seeds, not options.no_dinov2)
        row = [np.mean(scores[model] or np.nan) for model in MODELS]
        times = [np.median(seconds[model] or np.nan) for model in TIMED]
        spread = f"{min(scores['one step']):.1f} to {max(scores['one step']):.1f}"
        print_row(name, *(f"{value:.1f}" for value in (*row, *times)), spread)
        means += [] if is_regression(data) else [row]
    print_row("mean accuracy", *(f"{value:.1f}" for value in np.mean(means, axis=0)))


if __name__ == "__main__":
    main()
