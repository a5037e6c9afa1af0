"""Shankar et al.'s small CIFAR-10 subsets: the exact kernel beside the random features.

ZCA is fitted on all 50,000 normalised training images, nothing has a bias, and the features are
not standardised. Each random set of 320 class-balanced images also gives two sets of 160, whose
kernel values are a part of its own.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial

import numpy as np
from common import Data, cifar_parser, load_cifar, print_header, print_row, timed

from sklearn_convkernel import (
    BoostedExpmKernelClassifier,
    MyrtleKernel,
    MyrtleRandomFeatures,
    ZCATransformer,
)

SIZE = 320
N_CLASSES = 10
Kernels = tuple[np.ndarray, np.ndarray]


def exact(data: Data) -> Kernels:
    kernel = MyrtleKernel("myrtle10", activation="gaussian", final_activation=True, bias=0)
    return kernel.fit_transform(data.x_train), kernel.transform(data.x_test)


def from_features(architecture: str, n_components: int, data: Data) -> Kernels:
    features = MyrtleRandomFeatures(
        architecture, n_components=n_components, bias=0, standardize=False, random_state=0
    )
    train, test = features.fit_transform(data.x_train), features.transform(data.x_test)
    test -= train.mean(axis=0)
    train -= train.mean(axis=0)
    return train @ train.T, test @ train.T


MODELS: dict[str, Callable[[Data], Kernels]] = {
    "exact Gaussian myrtle10": exact,
    "16,384 myrtle5 features": partial(from_features, "myrtle5", 16_384),
    "131,072 myrtle5 features": partial(from_features, "myrtle5", 131_072),
    "65,536 myrtle7 features": partial(from_features, "myrtle7", 65_536),
}


def accuracy(data: Data, kernels: Kernels, rows: slice) -> float:
    gram, cross = kernels
    model = BoostedExpmKernelClassifier(kernel="precomputed", random_state=0)
    return 100 * model.fit(gram[rows, rows], data.y_train[rows]).score(cross[:, rows], data.y_test)


def main() -> None:
    parser = cifar_parser(__doc__)
    parser.add_argument("--sets", type=int, default=2)
    options = parser.parse_args()
    cifar = load_cifar(options.data)
    zca = ZCATransformer(0.3, normalize=True).fit(cifar.x_train)
    random = np.random.RandomState(0)
    classes = [random.permutation(np.flatnonzero(cifar.y_train == c)) for c in range(N_CLASSES)]
    sets = [
        Data(
            zca.transform(cifar.x_train[rows]),
            cifar.y_train[rows],
            zca.transform(cifar.x_test),
            cifar.y_test,
        )
        for rows in np.stack(classes, axis=1).ravel()[: options.sets * SIZE].reshape(-1, SIZE)
    ]

    print_header("model", "160 images, %", "320 images, %", "seconds for 320 and the test images")
    for name, compute in MODELS.items():
        scores, seconds = defaultdict(list), []
        for data in sets:
            kernels, spent = timed(compute, data)
            seconds.append(spent)
            for rows in (slice(0, SIZE // 2), slice(SIZE // 2, SIZE), slice(0, SIZE)):
                scores[rows.stop - rows.start].append(accuracy(data, kernels, rows))
        cells = (f"{np.mean(s):.1f} ({min(s):.1f} to {max(s):.1f})" for s in scores.values())
        print_row(name, *cells, f"{min(seconds):.0f}")


if __name__ == "__main__":
    main()
