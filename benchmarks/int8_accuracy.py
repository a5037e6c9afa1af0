"""What rounding the features to int8 does to a model of 10,000 images, and to its time."""

from contextlib import nullcontext
from unittest.mock import patch

import numpy as np
from common import cifar_parser, load_cifar, print_header, print_row, timed

from sklearn_convkernel import ConvKernelClassifier
from sklearn_convkernel.boosted import _workspace


def main() -> None:
    cifar = load_cifar(cifar_parser(__doc__).parse_args().data)
    # Unused training images resolve a smaller difference than the test images would.
    data, images, labels = cifar.first(10_000), cifar.x_train[-20_000:], cifar.y_train[-20_000:]
    print_header("kernel", "float32: %, s", "int8: %, s", "changed labels")
    for kernel in ("linear", "rbf"):
        predictions, cells = [], []
        for context in (
            patch.object(_workspace, "has_fast_int8", lambda device: False),
            nullcontext(),
        ):
            with context:
                model = ConvKernelClassifier(
                    nuisances=None, kernel=kernel, device="cpu", random_state=0
                )
                seconds = timed(model.fit, data.x_train, data.y_train)[1]
            predictions.append(model.predict(images))
            cells.append(f"{100 * np.mean(predictions[-1] == labels):.2f}, {seconds:.0f}")
        print_row(kernel, *cells, f"{np.not_equal(*predictions).sum()} of {len(labels):,}")


if __name__ == "__main__":
    main()
