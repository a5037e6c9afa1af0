"""The pretrained rival: a linear model on the last layer of a frozen DINOv2-small."""

from typing import Any

import numpy as np
import timm
import torch
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

DINOV2 = "vit_small_patch14_dinov2.lvd142m"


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


def frozen_dinov2(is_regression: bool) -> Any:
    network = timm.create_model(DINOV2, pretrained=True, num_classes=0, img_size=224).eval()
    head = RidgeCV(np.logspace(0, 5, 11)) if is_regression else LogisticRegression(max_iter=1000)
    features = FunctionTransformer(embed, kw_args={"network": network})
    return make_pipeline(features, StandardScaler(), head)
