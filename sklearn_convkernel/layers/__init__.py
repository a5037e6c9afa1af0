"""A model's layers as they really run, with their norms and their caps."""

from ._layers import (
    LAYER_TYPES,
    check_weights,
    filter_of,
    has_plain_weight,
    parametrized_error,
    settings_of,
    why_unreadable,
    with_weight,
)
from ._model_projection import CapHandle, cap_during_training, project_model
from ._plan import Job, plan, refuse_learned_scales
from ._products import PRODUCTS, Product, per_weight, read_product
from ._report import LayerNorms, ModelReport, analyze_model, row_label
from ._stored import Slot, own_tensors
from ._trace import Use, trace

__all__ = [
    "LAYER_TYPES",
    "PRODUCTS",
    "CapHandle",
    "Job",
    "LayerNorms",
    "ModelReport",
    "Product",
    "Slot",
    "Use",
    "analyze_model",
    "cap_during_training",
    "check_weights",
    "filter_of",
    "has_plain_weight",
    "own_tensors",
    "parametrized_error",
    "per_weight",
    "plan",
    "project_model",
    "read_product",
    "refuse_learned_scales",
    "row_label",
    "settings_of",
    "trace",
    "why_unreadable",
    "with_weight",
]
