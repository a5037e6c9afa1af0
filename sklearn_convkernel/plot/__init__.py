"""Figures of fits, heat maps and convolution spectra, in the style of scikit-learn's displays.

Each is drawn by its `from_...` method. It keeps its data, its `ax_` and its `figure_`, and
`plot(ax)` draws it again.
"""

from ._heat_maps import HeatMapDisplay
from ._held_out import HeldOutDisplay
from ._spectra import (
    ConvergenceDisplay,
    ModelNormsDisplay,
    SingularVectorsDisplay,
    SpectraDisplay,
    SpectrumErrorDisplay,
)

__all__ = [
    "ConvergenceDisplay",
    "HeatMapDisplay",
    "HeldOutDisplay",
    "ModelNormsDisplay",
    "SingularVectorsDisplay",
    "SpectraDisplay",
    "SpectrumErrorDisplay",
]
