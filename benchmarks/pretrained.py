"""A linear model on a pretrained ResNet-18's features, with the images of default_pipeline.py."""

import numpy as np
import timm
import torch
from common import Data, cifar_parser, load_cifar, print_header, print_row, timed
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler


@torch.no_grad()
def embed(images: np.ndarray, network: torch.nn.Module) -> np.ndarray:
    mean, std = (
        torch.tensor(network.pretrained_cfg[key])[:, None, None] for key in ("mean", "std")
    )
    pixels = (torch.from_numpy(images).permute(0, 3, 1, 2) / 255 - mean) / std
    parts = (
        torch.nn.functional.interpolate(part, 224, mode="bicubic") for part in pixels.split(16)
    )
    return torch.cat([network(part) for part in parts]).numpy()


def accuracy(network: torch.nn.Module, data: Data) -> float:
    features = FunctionTransformer(embed, kw_args={"network": network})
    model = make_pipeline(features, StandardScaler(), LogisticRegression(max_iter=1000))
    return model.fit(data.x_train, data.y_train).score(data.x_test, data.y_test)


def main() -> None:
    data = load_cifar(cifar_parser(__doc__).parse_args().data).first(1280)
    network = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    score, seconds = timed(accuracy, network, data)
    print_header("accuracy, %", "fit and predict, s")
    print_row(f"{100 * score:.1f}", f"{seconds:.1f}")


if __name__ == "__main__":
    main()
