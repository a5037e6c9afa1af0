"""myrtle11 on Tiny ImageNet, beside a ResNet-18 that is trained from scratch for the same time."""

import argparse
import math
import time
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import Data, load_folders, print_header, print_row, timed
from thesis_tables import CROP_AND_FLIP
from torchvision.models import resnet18

from sklearn_convkernel import BoostedExpmKernelClassifier, MyrtleRandomFeatures, ZCATransformer

BATCH_SIZE = 64
PEAK_RATE = 0.05
WARM_UP = 0.15


def fit_myrtle(data: Data, augment: Any, n_features: int, n_rounds: int) -> Any:
    model = BoostedExpmKernelClassifier(
        preprocess=ZCATransformer(),
        features=MyrtleRandomFeatures("myrtle11", n_components=n_features),
        random_state=0,
    )
    if augment is not None:
        # Finding the best round would compute every round's features twice.
        model.set_params(augment=augment, max_iter=n_rounds, early_stopping=False)
    return model.fit(data.x_train, data.y_train)


def as_input(images: np.ndarray) -> torch.Tensor:
    return (torch.from_numpy(images).permute(0, 3, 1, 2) - 115.0) / 70


def batches(data: Data, augment: Any) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    for _ in count():
        for rows in torch.randperm(len(data.x_train)).split(BATCH_SIZE):
            images = as_input(data.x_train[rows])
            if augment is not None:
                images = torch.stack([augment(image) for image in images])
            labels = torch.from_numpy(data.y_train[rows])
            yield images.contiguous(memory_format=torch.channels_last), labels


def train_resnet(data: Data, augment: Any, seconds: float) -> tuple[float, float]:
    """The accuracy and the epochs, under a learning rate that warms up and ends with the time."""
    torch.manual_seed(0)
    network = resnet18(num_classes=data.y_train.max() + 1).to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(network.parameters(), 0, 0.9, weight_decay=5e-4, fused=True)
    start, n_seen = time.perf_counter(), 0
    for images, labels in batches(data, augment):
        if (spent := (time.perf_counter() - start) / seconds) >= 1:
            break
        rate = min(spent / WARM_UP, 1) * (1 + math.cos(math.pi * spent)) / 2
        optimizer.param_groups[0]["lr"] = PEAK_RATE * rate
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(network(images), labels).backward()
        optimizer.step()
        n_seen += len(images)
    with torch.no_grad():
        outputs = torch.cat([network.eval()(part) for part in as_input(data.x_test).split(250)])
    return np.mean(outputs.argmax(dim=1).numpy() == data.y_test), n_seen / len(data.x_train)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="train/ and val/, each with a folder per class")
    parser.add_argument("--features", type=int, default=16_384)
    parser.add_argument("--rounds", type=int, default=10, help="with augmentation")
    options = parser.parse_args()
    data = load_folders(options.data, 64)
    # The kernel is compiled once per installation, which is not part of a fit.
    MyrtleRandomFeatures(n_components=32).fit(data.x_train[:1])

    print_header("augmentation", "fit, s", "myrtle11, %", "ResNet-18, %", "its epochs")
    for name, augment in (("none", None), ("crop 56 and flip", CROP_AND_FLIP)):
        model, seconds = timed(fit_myrtle, data, augment, options.features, options.rounds)
        ours = model.score(data.x_test, data.y_test)
        theirs, epochs = train_resnet(data, augment, seconds)
        print_row(
            name, f"{seconds:.0f}", f"{100 * ours:.1f}", f"{100 * theirs:.1f}", f"{epochs:.1f}"
        )


if __name__ == "__main__":
    main()
