"""From images and filters to the networks' normalised outputs, on any backend."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple, Protocol

import torch

from .._layout import Layer, Layout, trace_layers
from .._views import count_views, mirror_views, network_inputs, nonzero
from ._windows import Windows

# Adapted outputs have lengths near 1. Far shorter ones would be mostly rounding.
_LEAST_LENGTH = 1e-2
# For fewer images than this, starting a run takes longer than the run.
FEW_IMAGES = 16

RunNetworks = Callable[..., torch.Tensor]


class Networks(NamedTuple):
    """Per layer, filters (networks, c_out, c_in, 3, 3) and perhaps offsets (networks, c_out)."""

    filters: Sequence[torch.Tensor]
    offsets: Sequence[torch.Tensor] | None
    layout: Layout
    windows: Sequence[str]


class Backend(Protocol):
    # Fewer images than this take as long.
    IMAGES_PER_GROUP: int
    # Whether `run_networks` also takes a number of mirror views, over which it sums.
    MAKES_VIEWS: bool

    def run_networks(
        self,
        images: torch.Tensor,
        filters: Sequence[torch.Tensor],
        offsets: Sequence[torch.Tensor] | None,
        layers: Sequence[Layer],
        windows: Windows,
    ) -> torch.Tensor:
        """The last activations, pooled over each window: (images, networks, windows, c_out)."""

    def run_backward(self, *arguments: Any) -> torch.Tensor:
        """The images' gradients. Takes the same arguments, and then the outputs' gradients."""

    def workspace_bytes(self, layers: Sequence[Layer]) -> int: ...


class Differentiable(torch.autograd.Function):
    """`apply(backend, ...)` is `backend.run_networks(...)`, and keeps no activations."""

    @staticmethod
    def forward(context: Any, backend: Backend, images: torch.Tensor, *rest: Any) -> torch.Tensor:
        context.backward_pass = partial(backend.run_backward, images.detach(), *rest)
        return backend.run_networks(images, *rest).contiguous()

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, context.backward_pass(*gradients), None, None, None, None


def network_features(
    images: torch.Tensor,
    networks: Networks,
    bias: float,
    invariance: str | None,
    run: RunNetworks,
    together: bool = False,
    makes_views: bool = False,
) -> torch.Tensor:
    """The normalised outputs of all the networks, side by side. It is differentiable.

    `together` runs all the views in one call, which suits few images. `makes_views` leaves
    them to `run`, where they have one shape.
    """
    dtype, n_views = networks.filters[0].dtype, count_views(invariance)
    has_one_shape = invariance != "dihedral" or images.shape[2] == images.shape[3]
    if makes_views and has_one_shape:
        invariance, run = None, partial(run, n_views=n_views)
    if networks.offsets:
        views = mirror_views(images.to(dtype), invariance)
    else:
        views = network_inputs(images, bias, invariance, dtype)

    def outputs(view: torch.Tensor) -> torch.Tensor:
        layers = trace_layers(networks.layout, *view.shape[1:])
        windows = Windows.of(networks.windows, *layers[-1].output_sides)
        return run(view, networks.filters, networks.offsets, layers, windows)

    is_joint = together and has_one_shape and len(views) > 1
    parts = outputs(torch.cat(views)).chunk(len(views)) if is_joint else map(outputs, views)
    return _normalized(reduce(torch.add, parts), networks, n_views).flatten(1)


def _normalized(sums: torch.Tensor, networks: Networks, n_views: int) -> torch.Tensor:
    """Scale each window's output (..., c_out), summed over the views, to a length near 1.

    A network without offsets is positively homogeneous, so constant factors cancel in a length of
    exactly 1. The backends therefore sum where the thesis averages, and leave out its sqrt(2).
    With adapted filters an output keeps the fourth root of its length, which tells how strongly the
    network responds. That matters most on textures.
    """
    if networks.offsets:
        lengths = torch.linalg.vector_norm(sums, dim=-1, keepdim=True)
        roots = (lengths + n_views * _LEAST_LENGTH).rsqrt()
        return sums * ((roots / n_views**0.5).sqrt() * roots)
    # The outputs of a deep, narrow network can be too small to square.
    sums = sums / nonzero(sums.sum(dim=-1, keepdim=True))
    return sums / nonzero(torch.linalg.vector_norm(sums, dim=-1, keepdim=True))
