"""Networks under `constrain_lipschitz` beside the same ones trained freely, for as many steps."""

import numpy as np
import torch
from common import cifar_parser, load_cifar, print_header, print_row, timed
from torch import nn
from torch.nn import functional
from torchvision.models import resnet18

from sklearn_convkernel import certified_radius, constrain_lipschitz, lipschitz_bound
from sklearn_convkernel.nn import margin_loss

NOISE, WIDTH, PATCH = 0.1, 16, 16


def block(c_in: int, c_out: int, has_norm: bool) -> nn.Sequential:
    norms = [nn.BatchNorm2d(c_out)] * has_norm
    return nn.Sequential(nn.Conv2d(c_in, c_out, 3, padding=1), *norms, nn.ReLU())


class DnCNN(nn.Sequential):
    def __init__(self, has_norm: bool) -> None:
        middle = (block(WIDTH, WIDTH, has_norm) for _ in range(4))
        super().__init__(block(3, WIDTH, False), *middle, nn.Conv2d(WIDTH, 3, 3, padding=1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x - super().forward(x)


class UNet(nn.Module):
    def __init__(self, has_norm: bool) -> None:
        super().__init__()
        self.first = nn.Sequential(block(3, WIDTH, has_norm), block(WIDTH, WIDTH, has_norm))
        self.low = nn.Sequential(
            nn.MaxPool2d(2),
            block(WIDTH, 2 * WIDTH, has_norm),
            block(2 * WIDTH, 2 * WIDTH, has_norm),
            nn.ConvTranspose2d(2 * WIDTH, WIDTH, 2, stride=2),
        )
        self.last = nn.Sequential(block(2 * WIDTH, WIDTH, has_norm), nn.Conv2d(WIDTH, 3, 1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.last(torch.cat([fine := self.first(x), self.low(fine)], dim=1))


def train(model: nn.Module, loss: object, n_steps: int, rate: float) -> None:
    optimizer = torch.optim.Adam(model.parameters(), rate, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, n_steps)
    for _ in range(n_steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        schedule.step()
    model.eval()


def denoise(model: nn.Module, images: torch.Tensor, tests: torch.Tensor, n_steps: int) -> float:
    """Trained on patches. The peak signal-to-noise ratio is that of whole test images."""

    def error(clean: torch.Tensor) -> torch.Tensor:
        noisy = clean + NOISE * torch.randn_like(clean)
        return functional.mse_loss(
            model(noisy.contiguous(memory_format=torch.channels_last)), clean
        )

    patches = images[..., 8 : 8 + PATCH, 8 : 8 + PATCH]
    train(model, lambda: error(patches[torch.randint(len(images), (8,))]), n_steps, 0.003)
    with torch.no_grad():
        return -10 * float(error(tests[:200]).log10())


def classify(
    images: torch.Tensor,
    labels: torch.Tensor,
    tests: torch.Tensor,
    answers: torch.Tensor,
    n_steps: int,
) -> None:
    torch.manual_seed(0)

    def loss() -> torch.Tensor:
        rows = torch.randint(len(images), (64,))
        return margin_loss(model(images[rows]), labels[rows], radius=0.05, temperature=0.025)

    model = constrain_lipschitz(resnet18(num_classes=10), images[:1])
    seconds = timed(train, model, loss, n_steps, 0.002)[1]
    radii, is_right = certified_radius(model, tests), model(tests).argmax(1) == answers
    print(f"ResNet-18 after {seconds:.0f} s has the bound {lipschitz_bound(model, tests[:1]):.6f}.")
    for radius in (0, 8, 36):
        print(
            f"Certified at {radius}/255: {(is_right & (radii > radius / 255)).float().mean():.1%}"
        )


def main() -> None:
    parser = cifar_parser(__doc__)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    data = load_cifar(options.data)
    images, tests = (torch.from_numpy(x).permute(0, 3, 1, 2) / 255 for x in data[::2])
    labels, answers = (torch.from_numpy(y).long() for y in data[1::2])
    print_header("network", "batch norms", "free, dB", "bounded, dB", "largest gap", "bound")
    for kind, has_norm in ((kind, at) for kind in (UNet, DnCNN) for at in (False, True)):
        rows = []
        for seed in range(options.seeds):
            torch.manual_seed(seed)
            free, bounded = (
                kind(has_norm),
                constrain_lipschitz(kind(has_norm), images[:1, :, :PATCH, :PATCH]),
            )
            scores = [denoise(model, images, tests, options.steps) for model in (free, bounded)]
            rows.append([*scores, np.subtract(*scores), lipschitz_bound(bounded, tests[:1])])
        gap, bound = np.max(rows, axis=0)[2:]
        print_row(
            kind.__name__,
            has_norm,
            *np.mean(rows, axis=0)[:2].round(2),
            f"{gap:.2f}",
            f"{bound:.6f}",
        )

    classify(images, labels, tests, answers, options.steps // 2)


if __name__ == "__main__":
    main()
