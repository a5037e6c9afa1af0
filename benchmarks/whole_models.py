"""The norms of a trained ResNet-18, drawn as resnet18.png, and what its bounds cost and lose."""

from functools import partial

import torch
from common import print_header, print_row, timed
from resnet import EXAMPLE, load_resnet
from torch import nn

from sklearn_convkernel import analyze_model, lipschitz_bound
from sklearn_convkernel.plot import ModelNormsDisplay

PROBABLE = {"failure_probability": 1e-9, "random_state": 0}


def norms(resnet: nn.Module) -> None:
    report = analyze_model(resnet, EXAMPLE)
    print(report)
    figure = ModelNormsDisplay.from_report(report).figure_
    figure.savefig("resnet18.png", dpi=100, bbox_inches="tight")


def speed(resnet: nn.Module) -> None:
    print_header("ResNet-18 at 224x224", "seconds, the best of three")
    for name, function in (
        ("analyze_model", analyze_model),
        ("bounds_only=True", partial(analyze_model, bounds_only=True)),
        ("lipschitz_bound", lipschitz_bound),
    ):
        print_row(name, f"{min(timed(function, resnet, EXAMPLE)[1] for _ in range(3)):.2f}")


def tightness(resnet: nn.Module) -> None:
    conv = nn.Conv2d(64, 64, 3, bias=False)
    conv.weight = resnet.layer1[0].conv1.weight
    block, example = nn.Sequential(nn.ReflectionPad2d(1), conv), torch.zeros(1, 64, 32, 32)
    norm = analyze_model(block, example)[0].spectral_norm
    print_header("layer1.0.conv1 with reflect padding", "over the norm", "seconds")
    for kind, settings in ("certificate", {}), ("probabilistic", PROBABLE):
        bound, seconds = timed(partial(lipschitz_bound, **settings), block, example)
        print_row(kind, f"{bound / norm - 1:.1%}", f"{seconds:.2f}")


if __name__ == "__main__":
    trained = load_resnet()
    norms(trained)
    speed(trained)
    tightness(trained)
