"""From images and filters to unit-length network outputs, on either backend."""

from collections.abc import Sequence
from functools import reduce
from importlib import import_module
from typing import Protocol

import torch

from .._common.device import full_precision
from . import _torch_networks
from ._layout import Layer, Layout, trace_layers
from ._views import network_inputs, nonzero


class Backend(Protocol):
    # Fewer images than this take as long.
    IMAGES_PER_GROUP: int

    def run_networks(
        self, images: torch.Tensor, filters: Sequence[torch.Tensor], layers: Sequence[Layer]
    ) -> torch.Tensor: ...

    def workspace_bytes(self, layers: Sequence[Layer]) -> int: ...


def load_backend(fused: bool, device: torch.device) -> Backend:
    if not fused:
        return _torch_networks
    # Numba and Triton are slow to import, so only the one that is needed is.
    return import_module(f"._{device.type}_networks", __package__)


def network_features(
    images: torch.Tensor,
    filters: Sequence[torch.Tensor],
    layout: Layout,
    bias: float,
    invariance: str | None,
    backend: Backend,
) -> torch.Tensor:
    """The unit-length outputs of the networks side by side: (n_images, n_networks * c_out).

    A network is positively homogeneous, so constant factors cancel in the unit length. The
    backends therefore sum where the thesis averages, and leave out its sqrt(2).
    """
    with full_precision(images.device):
        per_view = (
            backend.run_networks(view, filters, trace_layers(layout, *view.shape[1:]))
            for view in network_inputs(images, bias, invariance, filters[0].dtype)
        )
        outputs = reduce(torch.Tensor.add_, per_view)
    # The outputs of a deep, narrow network can be too small to square.
    outputs /= nonzero(outputs.sum(dim=2, keepdim=True))
    outputs /= nonzero(torch.linalg.vector_norm(outputs, dim=2, keepdim=True))
    return outputs.flatten(1)
