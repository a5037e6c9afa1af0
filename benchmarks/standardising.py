"""The default pipeline with and without standardised features, on held-out training images."""

from pathlib import Path

import numpy as np
from common import cifar_parser, load_cifar, print_header, print_row
from sklearn.datasets import load_digits
from sklearn.model_selection import ShuffleSplit, cross_val_score
from sklearn.pipeline import make_pipeline

from sklearn_convkernel import BoostedExpmKernelClassifier, MyrtleRandomFeatures, ZCATransformer
from sklearn_convkernel.datasets import load_image_folder


def accuracy(images: np.ndarray, labels: np.ndarray, n_train: int, standardize: bool) -> str:
    model = make_pipeline(
        ZCATransformer(),
        MyrtleRandomFeatures(standardize=standardize, random_state=0),
        BoostedExpmKernelClassifier(random_state=0),
    )
    splits = ShuffleSplit(3, train_size=n_train, test_size=1400, random_state=0)
    return f"{100 * cross_val_score(model, images, labels, cv=splits).mean():.1f}"


def main() -> None:
    parser = cifar_parser(__doc__)
    parser.add_argument("tiny", type=Path, help="Tiny ImageNet, with a folder per class in train/")
    options = parser.parse_args()
    cifar, digits = load_cifar(options.data), load_digits()
    tiny = load_image_folder(options.tiny / "train", 32)
    print_header("data", "training images", "plain, %", "standardised, %")
    for name, images, labels, n_train in (
        ("CIFAR-10", cifar.x_train, cifar.y_train, 200),
        ("CIFAR-10", cifar.x_train, cifar.y_train, 1280),
        ("Tiny ImageNet at 32x32", tiny.images, tiny.target, 1280),
        ("Digits", digits.images, digits.target, 200),
    ):
        print_row(name, n_train, *(accuracy(images, labels, n_train, on) for on in (False, True)))


if __name__ == "__main__":
    main()
