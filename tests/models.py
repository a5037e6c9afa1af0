"""Small instances of every estimator, for the tests that all of them must pass."""

from itertools import pairwise

import pytest
import torch

from sklearn_convkernel import (
    BoostedExpmKernelClassifier,
    BoostedExpmKernelRegressor,
    ConvKernelClassifier,
    MyrtleKernel,
    MyrtleRandomFeatures,
    ZCATransformer,
)


def small_features(**settings):
    return MyrtleRandomFeatures(n_components=256, random_state=0, **settings)


def tiny_network(channels=3, seed=0):
    """Stands in for a pretrained one."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        widths, layers = [channels, 8, 12, 16], []
        for c_in, c_out in pairwise(widths):
            layers += [torch.nn.Conv2d(c_in, c_out, 3, padding=1), torch.nn.SiLU(inplace=True)]
        return torch.nn.Sequential(*layers, torch.nn.AdaptiveAvgPool2d(2), torch.nn.Flatten())


def every_estimator():
    """Parametrises a test over `make`, which returns a new, seeded estimator."""
    makers = {
        "zca": ZCATransformer,
        "features": small_features,
        "kernel": lambda: MyrtleKernel((1, "pool", 1)),
        "regressor": lambda: BoostedExpmKernelRegressor(kernel="rbf", random_state=0),
        "classifier": lambda: BoostedExpmKernelClassifier(
            features=small_features(), batch_size=100, max_iter=3, random_state=0
        ),
        "one step": lambda: ConvKernelClassifier(effort=0.02, random_state=0),
    }
    return pytest.mark.parametrize("make", makers.values(), ids=makers)


def outputs(model, X):
    """The real-valued result of any fitted estimator."""
    method = next(m for m in ("transform", "decision_function", "predict") if hasattr(model, m))
    return getattr(model, method)(X)
