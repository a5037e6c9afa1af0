"""One row of the thesis's Tables 5.2 and 5.3, at its settings or scaled down.

The rounds are chosen on held-out training images, where the thesis gives the best on the test set.
"""

import argparse
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from common import Data, load_cifar, load_folders, print_header, print_row, timed, warm
from sklearn.base import clone
from sklearn.model_selection import train_test_split
from torchvision.transforms import v2

from sklearn_convkernel import (
    BoostedExpmKernelClassifier,
    BoostedExpmKernelRegressor,
    MyrtleKernel,
    MyrtleRandomFeatures,
    ZCATransformer,
)
from sklearn_convkernel.datasets import load_image_folder


class Row(NamedTuple):
    data: str
    architecture: str
    n_features: int | None
    augment: Any
    published: float


CROP_AND_FLIP = v2.Compose([v2.RandomCrop(56), v2.RandomHorizontalFlip()])
ROWS = {
    "cifar-myrtle7": Row("cifar", "myrtle7", 800_000, None, 85.1),
    "cifar-myrtle10": Row("cifar", "myrtle10", 800_000, None, 86.1),
    "cifar-exact": Row("cifar", "myrtle10", None, None, 88.0),
    "tiny-imagenet": Row("tiny", "myrtle11", 327_680, None, 40.0),
    "tiny-imagenet-augmented": Row("tiny", "myrtle11", 327_680, CROP_AND_FLIP, 43.4),
    "imagenet-r": Row("r", "myrtle15", 32_768, None, 24.4),
    "imagenet-r-augmented": Row("r", "myrtle15", 32_768, v2.RandomCrop(196), 22.7),
}


def load(row: Row, path: Path) -> Data:
    if row.data == "cifar":
        return load_cifar(path, n_test=10_000)
    if row.data == "tiny":
        return load_folders(path, 64)
    everything = load_image_folder(path, 256)
    x_train, x_test, y_train, y_test = train_test_split(
        everything.images[:, 16:-16, 16:-16], everything.target, test_size=0.1, random_state=0
    )
    return Data(x_train, y_train, x_test, y_test)


def estimate_seconds(model: Any, data: Data) -> tuple[float, float]:
    """From small trials on this machine: the work that is done once, and that of each round."""
    n_train, n_test, batch = len(data.x_train), len(data.x_test), min(len(data.x_train), 2560)
    rows = np.random.default_rng(0).standard_normal((batch, 8192), np.float32)
    solver = BoostedExpmKernelRegressor(flow_time=1e-3, verbose=False)
    solve, with_gram = (warm(solver.fit, rows[:, :n], rows[:, 0])[1] for n in (2048, 8192))
    per_product = max(0, with_gram - solve) / (batch**2 * 6144)
    # A round runs twice: on the images that are not held out, and later on all.
    visits = 1.8 * max(2 / 3 * n_train, batch)
    per_round = solve * visits / batch
    if model.features is None:
        trial = data.x_train[:40], data.x_test[:40]
        per_pair = warm(model.kernel, *trial)[1] / (len(trial[0]) * len(trial[1]))
        return per_pair * n_train * (n_train / 2 + n_test), per_round
    n_features, images = model.features.n_components, data.x_train[:128]
    trial = clone(model.features).set_params(n_components=min(n_features, 1024))
    per_image = warm(trial.fit_transform, images)[1] / len(images) * n_features / trial.n_components
    if model.augment is None:
        return per_image * (2 * n_train + n_test) + per_product * n_train**2 * n_features, per_round
    per_round += per_image * (2 * visits + n_train / 5) + per_product * visits * batch * n_features
    return per_image * (2 * batch + n_test), per_round


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("row", choices=ROWS)
    parser.add_argument(
        "data",
        type=Path,
        help="CIFAR-10, as for the other benchmarks; Tiny ImageNet as train/ and val/, each with "
        "a folder per class; or ImageNet-R's folder",
    )
    parser.add_argument("--images", type=int, help="train on a random sample of this many")
    parser.add_argument("--test-images", type=int)
    parser.add_argument("--features", type=int)
    parser.add_argument("--rounds", type=int, default=30, help="the most")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--checkpoint-dir")
    parser.add_argument("--estimate-only", action="store_true")
    options = parser.parse_args()
    row = ROWS[options.row]
    data, random = load(row, options.data), np.random.RandomState(0)
    data = data.rows(np.sort(random.permutation(len(data.x_train))[: options.images]))
    tested = random.permutation(len(data.x_test))[: options.test_images]
    data = data._replace(x_test=data.x_test[tested], y_test=data.y_test[tested])

    model = BoostedExpmKernelClassifier(
        preprocess=ZCATransformer(0.3, normalize=True),
        augment=row.augment,
        # The thesis's time suits only its own sizes.
        flow_time="auto" if options.images or options.features else 1e5,
        max_iter=options.rounds,
        checkpoint_dir=options.checkpoint_dir,
        random_state=0,
    )
    network = {"architecture": row.architecture, "bias": 0, "backend": options.backend}
    if row.n_features is None:
        model.kernel = MyrtleKernel(
            final_activation=True, checkpoint_dir=options.checkpoint_dir, **network
        )
    else:
        model.features = MyrtleRandomFeatures(
            n_components=options.features or row.n_features, standardize=False, **network
        )

    once, per_round = estimate_seconds(model, data)
    has_rounds = row.augment is not None or len(data.x_train) > model.batch_size
    rounds = (min(8, options.rounds), options.rounds) if has_rounds else (1, 1)
    low, high = (timedelta(seconds=round(once + per_round * count)) for count in rounds)
    print(f"After the whitening, expect {low} to {high}, depending on the rounds.", flush=True)
    if options.estimate_only:
        return
    accuracy, seconds = timed(
        lambda: model.fit(data.x_train, data.y_train).score(data.x_test, data.y_test)
    )
    print_header("row", "training images", "rounds", "accuracy, %", "thesis, %", "time")
    spent = timedelta(seconds=round(seconds))
    print_row(
        options.row, len(data.x_train), model.n_iter_, f"{100 * accuracy:.1f}", row.published, spent
    )


if __name__ == "__main__":
    main()
