"""The classifier of examples/certified_classifier.py on all of CIFAR-10, beside deel-torchlip.

Its settings were chosen on 3,000 training images that were then held out. The peer, which needs
`pip install deel-torchlip`, has the same shape and loss in its own orthogonal layers, under Adam.
"""

import runpy
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from common import cifar_parser, load_cifar, print_header, print_row
from torch import nn
from torch.nn import functional

from sklearn_convkernel import certified_radius, lipschitz_bound, spectral_norm
from sklearn_convkernel.nn import margin_loss

RADIUS = 36 / 255
EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples/certified_classifier.py"))


def shares_of(seconds: float) -> Iterator[float]:
    start = time.perf_counter()
    while (share := (time.perf_counter() - start) / seconds) < 1:
        yield share


def batch(
    images: torch.Tensor, labels: torch.Tensor, size: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Shifted by up to two pixels, and half of them mirrored."""
    rows, (x, y) = torch.randint(len(images), (size,)), torch.randint(5, (2,)).tolist()
    shifted = functional.pad(images[rows], (x, 4 - x, y, 4 - y), "reflect")[..., 2:-2, 2:-2]
    shifted[: size // 2] = shifted[: size // 2].flip(3)
    return shifted.contiguous(memory_format=torch.channels_last), labels[rows]


def ours(images: torch.Tensor, labels: torch.Tensor, seconds: float) -> nn.Module:
    model = spectral_norm(EXAMPLE["build"](images, width=64), images[:1])
    EXAMPLE["train"](model, lambda: batch(images, labels, 1024), shares_of(seconds))
    return model


def torchlip(images: torch.Tensor, labels: torch.Tensor, seconds: float) -> nn.Module:
    from deel import torchlip

    layers = []
    for layer in EXAMPLE["build"](images, width=64):
        if isinstance(layer, nn.Conv2d):
            # Its convolutions are scaled down for overlaps that these do not have.
            unfolded = layer.weight[0].numel()
            linear = torchlip.SpectralConv2d(unfolded, layer.out_channels, 1)
            layers += nn.PixelUnshuffle(layer.stride[0]), linear
        elif isinstance(layer, nn.Linear):
            layers.append(torchlip.SpectralLinear(layer.in_features, layer.out_features))
        else:
            layers.append(layer)
    optimizer = torch.optim.Adam((model := nn.Sequential(*layers)).parameters(), fused=True)
    for share in shares_of(seconds):
        optimizer.param_groups[0]["lr"] = 0.002 * min(0.05 + 20 * share, 1 - share)
        inputs, targets = batch(images, labels, 1024)
        optimizer.zero_grad()
        margin_loss(model(inputs), targets).backward()
        optimizer.step()
    return model.eval().requires_grad_(False)


def main() -> None:
    parser = cifar_parser(__doc__)
    parser.add_argument("--seconds", type=float, default=595)
    parser.add_argument("--peer", action="store_true", help="train deel-torchlip's instead")
    options = parser.parse_args()
    data = load_cifar(options.data, n_test=10000)
    images, tests = (torch.from_numpy(x).permute(0, 3, 1, 2) / 255 - 0.47 for x in data[::2])
    labels, answers = (torch.from_numpy(y).long() for y in data[1::2])

    torch.manual_seed(0)
    start = time.perf_counter()
    model = (torchlip if options.peer else ours)(images, labels, options.seconds)
    with torch.nn.utils.parametrize.cached():
        radii = certified_radius(model, tests, batch_size=1000, device="cpu")
        seconds = time.perf_counter() - start
        is_right = torch.cat([model(part).argmax(dim=1) for part in tests.split(500)]) == answers
        parts = zip(tests.split(500), radii.split(500), strict=True)
        print_header("accuracy, %", "certified, %", "bound", "changed by an attack", "seconds")
        print_row(
            f"{100 * is_right.float().mean():.1f}",
            f"{100 * (is_right & (radii > RADIUS)).float().mean():.1f}",
            f"{lipschitz_bound(model, tests[:1]):.6f}",
            sum(EXAMPLE["count_changed_labels"](model, *part) for part in parts),
            f"{seconds:.0f}",
        )


if __name__ == "__main__":
    main()
