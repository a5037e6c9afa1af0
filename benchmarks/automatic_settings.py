"""The automatic settings beside the best fixed ones in hindsight.

The best of the grid is found on the test images, so it flatters the fixed settings. It is a bound
to compare with, and nothing is chosen from it.
"""

import numpy as np
from common import Data, cifar_parser, load_cifar, print_header, print_row
from sklearn.pipeline import make_pipeline

from sklearn_convkernel import BoostedExpmKernelClassifier, MyrtleRandomFeatures, ZCATransformer

REGULARIZATIONS = {200: (1, 3, 10, 30), 1280: (0.3, 1, 3, 10), 10_000: (0.3, 1, 3)}
FLOW_TIMES = (30, 100, 300, 1e3, 1e4, 1e5)
MOST_ROUNDS = 12


def featurize(data: Data, regularization: float | str) -> Data:
    steps = make_pipeline(ZCATransformer(regularization), MyrtleRandomFeatures(random_state=0))
    return data._replace(
        x_train=steps.fit_transform(data.x_train), x_test=steps.transform(data.x_test)
    )


def fixed_results(data: Data, regularization: float) -> list[tuple[float, float, float, int]]:
    train, _, test, _ = featurize(data, regularization)
    mean = train.mean(axis=0)
    train, test = train - mean, test - mean
    gram, cross = train @ train.T, test @ train.T
    results = []
    for flow_time in FLOW_TIMES:
        model = BoostedExpmKernelClassifier(
            kernel="precomputed",
            flow_time=flow_time,
            max_iter=MOST_ROUNDS,
            early_stopping=False,
            random_state=0,
        ).fit(gram, data.y_train)
        for rounds, labels in enumerate(model.staged_predict(cross), 1):
            results.append((np.mean(labels == data.y_test), regularization, flow_time, rounds))
    return results


def main() -> None:
    cifar = load_cifar(cifar_parser(__doc__).parse_args().data)
    print_header("images", "automatic, %", "best fixed, %", "its regularization, time and rounds")
    for n_images, regularizations in REGULARIZATIONS.items():
        data = cifar.first(n_images)
        features = featurize(data, "auto")
        model = BoostedExpmKernelClassifier(random_state=0).fit(features.x_train, data.y_train)
        automatic = model.score(features.x_test, data.y_test)
        best, *settings = max(r for value in regularizations for r in fixed_results(data, value))
        described = ", ".join(f"{setting:g}" for setting in settings)
        print_row(f"{n_images:,}", f"{100 * automatic:.2f}", f"{100 * best:.2f}", described)


if __name__ == "__main__":
    main()
