"""The three-step pipeline with no arguments, beside an RBF SVC, on 1,280 CIFAR-10 images."""

from typing import Any

import numpy as np
from common import Data, cifar_parser, load_cifar, print_header, print_row, timed
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC

from sklearn_convkernel import BoostedExpmKernelClassifier, MyrtleRandomFeatures, ZCATransformer

N_RUNS = 5


def accuracy(model: Any, data: Data) -> float:
    return 100 * model.fit(data.x_train, data.y_train).score(data.x_test, data.y_test)


def main() -> None:
    images = load_cifar(cifar_parser(__doc__).parse_args().data).first(1280)
    pixels = images._replace(
        x_train=images.x_train.reshape(-1, 3072), x_test=images.x_test.reshape(-1, 3072)
    )
    ours = make_pipeline(ZCATransformer(), MyrtleRandomFeatures(), BoostedExpmKernelClassifier())
    # The kernel is compiled once per installation, which is not part of a fit.
    MyrtleRandomFeatures(n_components=8).fit_transform(images.x_train[:1])

    runs = np.array(
        [[timed(accuracy, ours, images), timed(accuracy, SVC(), pixels)] for _ in range(N_RUNS)]
    )
    print_header("model", "accuracy, % (range)", "fit and predict, s (median)")
    for name, (scores, seconds) in zip(("pipeline", "SVC"), runs.transpose(1, 2, 0), strict=True):
        spread = f"{scores.mean():.1f} ({scores.min():.1f} to {scores.max():.1f})"
        print_row(name, spread, f"{np.median(seconds):.1f}")
    print(f"Time against the SVC: {np.median(runs[:, 0, 1] / runs[:, 1, 1]):.2f}")


if __name__ == "__main__":
    main()
