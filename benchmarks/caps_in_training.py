"""Whether `spectral_norm` holds its cap at every step of Adam, and what a step costs.

SNGAN's discriminator tells images from blurred, noisy ones. A DnCNN denoises. A residual branch
learns to cancel its input, which pushes all its singular values against the cap.
"""

import copy
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from common import cifar_parser, load_cifar, print_header, print_row, timed
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, parametrize

from sklearn_convkernel import ConvSpectrumAnalyzer, spectral_norm


class Task(NamedTuple):
    build: Callable[[], nn.Sequential]
    loss: Callable[[nn.Module, torch.Tensor], torch.Tensor]
    shape: tuple[int, ...] = 1, 3, 32, 32
    cap: float = 1.0


def discriminator() -> nn.Sequential:
    layers = []
    for depth, (c_in, c_out) in enumerate(pairwise((3, 64, 64, 128, 128, 256, 256, 512))):
        layers += [nn.Conv2d(c_in, c_out, 3 + depth % 2, 1 + depth % 2, 1), nn.LeakyReLU(0.1)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(512 * 4 * 4, 1))


def hinge(model: nn.Module, images: torch.Tensor) -> torch.Tensor:
    fakes = functional.avg_pool2d(images[16:], 3, 1, 1) + 0.1 * torch.randn(16, 3, 32, 32)
    real, fake = model(torch.cat([images[:16], fakes])).chunk(2)
    return functional.relu(1 - real).mean() + functional.relu(1 + fake).mean()


def dncnn() -> nn.Sequential:
    widths = pairwise((3, *[32] * 5, 3))
    return nn.Sequential(
        *(at for pair in widths for at in (nn.Conv2d(*pair, 3, padding=1), nn.ReLU()))
    )[:-1]


def denoising(model: nn.Module, images: torch.Tensor) -> torch.Tensor:
    return functional.mse_loss(model(images[:8] + 0.2 * torch.randn(8, 3, 32, 32)), images[:8])


def branch() -> nn.Sequential:
    layers = nn.Conv2d(12, 16, 3, padding=1), nn.Conv2d(16, 16, 1), nn.Conv2d(16, 12, 3, padding=1)
    return nn.Sequential(*(part for layer in layers for part in (nn.ELU(), layer)))


def cancelling(model: nn.Module, _: torch.Tensor) -> torch.Tensor:
    return ((z := torch.randn(32, 12, 8, 8)) + model(z)).square().mean()


TASKS = {
    "Residual branch": Task(branch, cancelling, (1, 12, 8, 8), 0.97),
    "DnCNN": Task(dncnn, denoising),
    "Discriminator": Task(discriminator, hinge),
}


@torch.no_grad()
def true_norms(model: nn.Sequential, side: int) -> np.ndarray:
    """Each layer's side and converged norm. In `parametrize.cached`, of the weights that ran."""
    rows = []
    for layer in (layer for layer in model if hasattr(layer, "bias")):
        if isinstance(layer, nn.Linear):
            rows.append((1, float(layer.weight.norm())))
            continue
        analyzer = ConvSpectrumAnalyzer(
            side, n_values=1, stride=layer.stride, padding=layer.padding
        )
        rows.append(
            (side, analyzer.set_params(method="exact").fit(layer.weight).singular_values_[0, 0])
        )
        side //= layer.stride[0]
    return np.array(rows).T


def step(
    model: nn.Module, optimizer: torch.optim.Optimizer, task: Task, images: torch.Tensor
) -> None:
    optimizer.zero_grad()
    task.loss(model, images).backward()
    optimizer.step()


def follow(task: Task, rate: float, n_steps: int, batch: Callable[[], torch.Tensor]) -> list[str]:
    torch.manual_seed(0)
    model = spectral_norm(task.build(), torch.zeros(task.shape), task.cap)
    optimizer, highest = torch.optim.Adam(model.parameters(), rate), 0
    for _ in range(n_steps):
        with parametrize.cached():
            step(model, optimizer, task, batch())
            highest = max(highest, true_norms(model, task.shape[2])[1].max())
    (sides, trained), (_, evaluated) = (
        true_norms(model.train(at), task.shape[2]) for at in (True, False)
    )
    is_large = sides >= min(16, task.shape[2])
    return [f"{highest / task.cap:.3f}", f"{1 - (evaluated / trained)[is_large].min():.1%}"]


def compare_times(rate: float, n_steps: int, batch: Callable[[], torch.Tensor]) -> str:
    """The two take their steps in turn."""
    theirs, task = discriminator(), TASKS["Discriminator"]
    ours = spectral_norm(copy.deepcopy(theirs), torch.zeros(task.shape))
    for layer in filter(lambda layer: hasattr(layer, "weight"), theirs):
        parametrizations.spectral_norm(layer)
    optimizers = {model: torch.optim.Adam(model.parameters(), rate) for model in (ours, theirs)}
    seconds = [
        [timed(step, *at, task, batch())[1] for at in optimizers.items()] for _ in range(n_steps)
    ]
    mine, other = np.mean(seconds, axis=0)
    return f"At {rate}: {1e3 * mine:.0f} ms a step, {mine / other:.2f} times torch's spectral_norm"


def main() -> None:
    parser = cifar_parser(__doc__)
    parser.add_argument("--steps", type=int, default=60)
    options = parser.parse_args()
    pixels = torch.from_numpy(load_cifar(options.data).x_train).permute(0, 3, 1, 2)

    def batch() -> torch.Tensor:
        return (pixels[torch.randint(len(pixels), (32,))] / 127.5 - 1).contiguous()

    print_header("network", "rate", "highest norm, of the cap", "lost in evaluation mode")
    for name, task in TASKS.items():
        for rate in (0.001, 0.003):
            print_row(name, rate, *follow(task, rate, options.steps, batch))
    for rate in (0.0002, 0.001, 0.003):
        print(compare_times(rate, options.steps, batch))


if __name__ == "__main__":
    main()
