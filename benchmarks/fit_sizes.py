"""The one-step estimator's time by the number and the size of the images: enlarged CIFAR-10."""

import torch
from common import cifar_parser, load_cifar, print_header, print_row, timed

from sklearn_convkernel import ConvKernelClassifier

SIZES = [(100, 32), (1000, 32), (10_000, 32), (100, 64), (1000, 64), (100, 224), (1000, 224)]


def main() -> None:
    cifar = load_cifar(cifar_parser(__doc__).parse_args().data)
    ConvKernelClassifier(effort=0.1).fit(*cifar.first(100)[:2])
    print_header("images", "side", "fit, s", "predicting 100, s")
    for n_images, side in SIZES:
        images, labels = cifar.first(n_images)[:2]
        planes = torch.from_numpy(images).permute(0, 3, 1, 2)
        images = torch.nn.functional.interpolate(planes, side, mode="bilinear").numpy()
        model, fitting = timed(
            ConvKernelClassifier(nuisances=None, random_state=0).fit, images, labels
        )
        _, predicting = timed(model.predict, images[:100])
        print_row(f"{n_images:,}", side, f"{fitting:.1f}", f"{predicting:.1f}")


if __name__ == "__main__":
    main()
