"""Convolutional kernel methods as scikit-learn estimators, on CPU and GPU."""

from .flow._classifier import BoostedExpmKernelClassifier
from .flow._regressor import BoostedExpmKernelRegressor
from .myrtle._features import MyrtleRandomFeatures
from .whitening._transformer import ZCATransformer

__all__ = [
    "BoostedExpmKernelClassifier",
    "BoostedExpmKernelRegressor",
    "MyrtleRandomFeatures",
    "ZCATransformer",
]
