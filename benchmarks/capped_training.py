"""A small CNN trained on CIFAR-10 without a cap, with torch's spectral_norm, and with our cap.

torch's reshaped weights are scaled to the same number as our cap. The settings were not tuned.
"""

import time

import numpy as np
import torch
from common import Data, cifar_parser, load_cifar, print_header, print_row
from torch import nn
from torch.nn.utils import parametrizations, parametrize

from sklearn_convkernel import analyze_model, cap_during_training

BATCH_SIZE = 64
EXAMPLE = torch.zeros(1, 3, 32, 32)


class Times(nn.Module):
    def __init__(self, factor: float) -> None:
        super().__init__()
        self.factor = factor

    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return self.factor * weight


def small_cnn() -> nn.Sequential:
    layers = []
    for c_in, c_out, stride in ((3, 16, 1), (16, 32, 2), (32, 32, 1), (32, 64, 2)):
        layers += [nn.Conv2d(c_in, c_out, 3, stride, padding=1), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 8 * 8, 10))


def as_tensor(images: np.ndarray) -> torch.Tensor:
    return (torch.from_numpy(images).permute(0, 3, 1, 2) - 128.0) / 64


def train(data: Data, way: str, cap: float, n_epochs: int) -> None:
    torch.manual_seed(0)
    model = small_cnn()
    for layer in model:
        if way == "torch's spectral_norm" and hasattr(layer, "weight"):
            parametrizations.spectral_norm(layer)
            parametrize.register_parametrization(layer, "weight", Times(cap))
    optimizer = torch.optim.Adam(model.parameters())
    images, labels = as_tensor(data.x_train), torch.from_numpy(data.y_train).long()

    start, handle = time.perf_counter(), None
    if way == "cap_during_training":
        handle = cap_during_training(model, optimizer, EXAMPLE, cap, device="cpu")
    for _ in range(n_epochs):
        for batch in torch.randperm(len(images)).split(BATCH_SIZE):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
    if handle:
        handle.project()
    seconds = (time.perf_counter() - start) / n_epochs

    accuracy = np.mean(model.eval()(as_tensor(data.x_test)).argmax(dim=1).numpy() == data.y_test)
    norms = ", ".join(f"{row.spectral_norm:.2f}" for row in analyze_model(model, EXAMPLE))
    print_row(way, norms, f"{100 * accuracy:.1f}", f"{seconds:.1f}")


def main() -> None:
    parser = cifar_parser(__doc__)
    parser.add_argument("--cap", type=float, default=2.0)
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args()
    data = load_cifar(options.data)
    print_header("training", "true norms of the five layers", "accuracy, %", "s per epoch")
    for way in ("no cap", "torch's spectral_norm", "cap_during_training"):
        train(data, way, options.cap, options.epochs)


if __name__ == "__main__":
    main()
