"""Convolutions as linear operators: their spectra, certificates and projections."""

from ._borders import border_depth
from ._certificate import LOOSE_FACTOR, ROUNDING_MARGIN, certify, choose_majorant
from ._circulant import Circulant
from ._convolution import Convolution
from ._geometry import MATRIX, Geometry, most_repeats
from ._iterations import repeat_last
from ._probable import HEADROOM, Chance, probable_norms
from ._projection import MAX_ITER, TOL, Cap, Projection, least_margin
from ._settings import LayerSettings, per_axis
from ._spectra import (
    METHODS,
    Spectra,
    choose_method,
    compute_norms,
    compute_spectra,
    count_values,
    upper_bounds,
)
from ._tensors import length, normalize, per_bank, where_float64_runs
from ._vectors import singular_vectors

__all__ = [
    "HEADROOM",
    "LOOSE_FACTOR",
    "MATRIX",
    "MAX_ITER",
    "METHODS",
    "ROUNDING_MARGIN",
    "TOL",
    "Cap",
    "Chance",
    "Circulant",
    "Convolution",
    "Geometry",
    "LayerSettings",
    "Projection",
    "Spectra",
    "border_depth",
    "certify",
    "choose_majorant",
    "choose_method",
    "compute_norms",
    "compute_spectra",
    "count_values",
    "least_margin",
    "length",
    "most_repeats",
    "normalize",
    "per_axis",
    "per_bank",
    "probable_norms",
    "repeat_last",
    "singular_vectors",
    "upper_bounds",
    "where_float64_runs",
]
