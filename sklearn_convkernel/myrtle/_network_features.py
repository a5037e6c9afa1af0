"""From images and filters to unit-length network outputs, on either backend."""

from collections.abc import Sequence
from functools import reduce
from typing import Protocol

import torch

from .._common.device import full_precision
from . import _torch_networks
from ._layout import Layer, Layout, trace_layers

INVARIANCES = (None, "flip", "dihedral")

_IMAGE_AXES = (1, 2, 3)


class Backend(Protocol):
    def run_networks(
        self, images: torch.Tensor, filters: Sequence[torch.Tensor], layers: Sequence[Layer]
    ) -> torch.Tensor: ...

    def workspace_bytes(self, layers: Sequence[Layer]) -> int: ...


def load_backend(fused: bool) -> Backend:
    if not fused:
        return _torch_networks
    # Numba is slow to import, and a GPU has no use for it.
    from . import _fused_networks

    return _fused_networks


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
    if bias:
        images = torch.cat([images, torch.full_like(images[:, :1], bias)], dim=1)
    # For the same reason each image may be scaled on its own, into the range of float32.
    peaks = torch.maximum(images.amax(_IMAGE_AXES, True), -images.amin(_IMAGE_AXES, True))
    images = (images / _nonzero(peaks)).to(filters[0].dtype)
    with full_precision(images.device):
        per_view = (
            backend.run_networks(view, filters, trace_layers(layout, *view.shape[1:]))
            for view in _symmetric_views(images, invariance)
        )
        outputs = reduce(torch.Tensor.add_, per_view)
    # The outputs of a deep, narrow network can be too small to square.
    outputs /= _nonzero(outputs.sum(dim=2, keepdim=True))
    outputs /= _nonzero(torch.linalg.vector_norm(outputs, dim=2, keepdim=True))
    return outputs.flatten(1)


def _symmetric_views(images: torch.Tensor, invariance: str | None) -> list[torch.Tensor]:
    views = [images]
    if invariance is not None:
        views += [images.flip(3)]
    if invariance == "dihedral":
        views += [view.flip(2) for view in views]
        views += [view.transpose(2, 3) for view in views]
    return views


def _nonzero(sizes: torch.Tensor) -> torch.Tensor:
    """Black images and dead networks have size 0, and stay 0."""
    return sizes.clamp_(min=torch.finfo(sizes.dtype).tiny)
