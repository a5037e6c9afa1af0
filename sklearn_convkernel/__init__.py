"""Convolutional kernel methods and convolution spectra as scikit-learn estimators."""

from . import datasets, plot

# Not in `__all__`, where it would take the place of torch's.
from . import nn as nn
from .boosted._classifier import BoostedExpmKernelClassifier
from .boosted._regressor import BoostedExpmKernelRegressor
from .design._sources import FeatureSource
from .layers import (
    CapHandle,
    LayerNorms,
    ModelReport,
    analyze_model,
    cap_during_training,
    project_model,
)
from .lipschitz._bound import lipschitz_bound
from .lipschitz._constrain import constrain_lipschitz
from .lipschitz._radius import certified_radius
from .lipschitz._spectral_norm import remove_spectral_norm, spectral_norm
from .myrtle.exact._kernel import MyrtleKernel
from .myrtle.features._features import MyrtleRandomFeatures
from .one_step._classifier import ConvKernelClassifier
from .one_step._regressor import ConvKernelRegressor
from .pretrained._features import PretrainedFeatures
from .spectrum._analyzer import ConvSpectrumAnalyzer
from .spectrum._bidiagonal import bidiagonal_bounds, bidiagonal_singular_values
from .spectrum._penalty import spectral_norm_bound
from .spectrum._projector import SpectralNormProjector
from .volumes._features import VolumeFeatures
from .whitening._transformer import ZCATransformer

__all__ = [
    "BoostedExpmKernelClassifier",
    "BoostedExpmKernelRegressor",
    "CapHandle",
    "ConvKernelClassifier",
    "ConvKernelRegressor",
    "ConvSpectrumAnalyzer",
    "FeatureSource",
    "LayerNorms",
    "ModelReport",
    "MyrtleKernel",
    "MyrtleRandomFeatures",
    "PretrainedFeatures",
    "SpectralNormProjector",
    "VolumeFeatures",
    "ZCATransformer",
    "analyze_model",
    "bidiagonal_bounds",
    "bidiagonal_singular_values",
    "cap_during_training",
    "certified_radius",
    "constrain_lipschitz",
    "datasets",
    "lipschitz_bound",
    "plot",
    "project_model",
    "remove_spectral_norm",
    "spectral_norm",
    "spectral_norm_bound",
]
