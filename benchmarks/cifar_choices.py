"""Architecture, standardising and kernel for all of CIFAR-10, compared without any test image.

A fifth of the training images stands in for the whole, and another fifth is held out. Each
architecture gets as many features as would cost the same time on all the images.
"""

import numpy as np
import torch
from common import Data, cifar_parser, load_cifar, print_header, print_row

from sklearn_convkernel import BoostedExpmKernelClassifier, MyrtleRandomFeatures, ZCATransformer

N_IMAGES = 10_000
FEATURES = {"myrtle5": 32_768, "myrtle7": 28_672, "myrtle10": 6144}
RBF_GAMMA = 0.25


def accuracy(kernel: torch.Tensor, data: Data) -> str:
    """`kernel` has a row for each training and held-out image."""
    model = BoostedExpmKernelClassifier(kernel="precomputed", random_state=0)
    model.fit(kernel[:N_IMAGES], data.y_train)
    return f"{100 * model.score(kernel[N_IMAGES:], data.y_test):.1f}"


def compare(architecture: str, data: Data) -> list[str]:
    features = MyrtleRandomFeatures(
        architecture, n_components=FEATURES[architecture], invariance="flip", random_state=0
    ).fit(data.x_train)
    standard = torch.from_numpy(features.transform(np.concatenate([data.x_train, data.x_test])))
    plain = standard * torch.from_numpy(features.scale_).float()
    products = standard @ standard[:N_IMAGES].T
    squares = standard.square().sum(dim=1)
    rbf = torch.exp(-RBF_GAMMA * (squares[:, None] + squares[:N_IMAGES] - 2 * products))
    return [accuracy(kernel, data) for kernel in (plain @ plain[:N_IMAGES].T, products, rbf)]


def main() -> None:
    cifar = load_cifar(cifar_parser(__doc__).parse_args().data)
    images = ZCATransformer().fit(cifar.x_train).transform(cifar.x_train[: 2 * N_IMAGES])
    train, held_out = slice(N_IMAGES), slice(N_IMAGES, 2 * N_IMAGES)
    data = Data(images[train], cifar.y_train[train], images[held_out], cifar.y_train[held_out])
    print_header("networks", "features", "plain, %", "standardised, %", "and an RBF kernel, %")
    for architecture, n_features in FEATURES.items():
        print_row(architecture, f"{n_features:,}", *compare(architecture, data))


if __name__ == "__main__":
    main()
