"""The top singular vectors of convolutions, as images."""

from collections.abc import Iterable, Iterator

import torch

from .._runtime.precision import full_precision
from .._runtime.progress import Verbose
from ._certificate import bank_tiles
from ._geometry import Geometry
from ._matrix_free import dominant_subspaces
from ._spectra import checked_dense, count_values, prefers_matrix_free
from ._tensors import constant, normalize


def singular_vectors(
    filters: torch.Tensor, geometry: Geometry, n_vectors: int, transposed: bool, verbose: Verbose
) -> tuple[torch.Tensor, torch.Tensor]:
    """Unit inputs and their outputs, each (filters, vectors, channels, ...), of float64 filters."""
    if n_vectors > (n_values := count_values(filters, geometry, "exact")):
        raise ValueError(f"n_vectors={n_vectors}, but the layer has {n_values} singular values.")
    banks = geometry.split(filters)
    banks, scales = normalize(banks * constant(geometry.live_taps(), banks))
    n_kept = min(n_vectors, n_values // geometry.groups)
    with full_precision(filters.device):
        left, values, right = map(
            torch.cat, zip(*_triples(banks, geometry, n_kept, verbose), strict=True)
        )
    values, best = (values * scales[:, None]).view(len(filters), -1).topk(n_vectors)
    rows = torch.arange(len(filters), device=filters.device)[:, None]
    ranks = torch.arange(n_vectors, device=filters.device)

    def as_images(vectors: torch.Tensor, sides: list[int]) -> torch.Tensor:
        """A vector lies in the channels of its own group."""
        images = vectors.new_zeros(len(filters), n_vectors, geometry.groups, vectors.shape[2])
        images[rows, ranks, best // n_kept] = vectors.reshape(len(filters), -1, vectors.shape[2])[
            rows, best
        ]
        return images.view(len(filters), n_vectors, -1, *sides)

    pair = (
        as_images(right, [axis.inputs for axis in geometry.axes]),
        as_images(left, [axis.outputs for axis in geometry.axes]),
    )
    inputs, outputs = pair[::-1] if transposed else pair
    return inputs, outputs * values.view(*values.shape, *[1] * (outputs.ndim - 2))


def _triples(
    banks: torch.Tensor, geometry: Geometry, n_kept: int, verbose: Verbose
) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
    """For runs of banks: the left vectors, the values and the right vectors, a row for each."""
    subspaces: Iterable[tuple[torch.Tensor | None, torch.Tensor]]
    if prefers_matrix_free(banks, geometry, n_kept):
        subspaces = dominant_subspaces(banks, geometry, n_kept, verbose)
    else:
        dense = checked_dense(banks, geometry, "Lower n_vectors or input_size.")
        subspaces = ((None, dense.written_out(banks[tile])) for tile in bank_tiles(dense, banks))
    for basis, images in subspaces:
        left, values, right = torch.linalg.svd(images, full_matrices=False)
        right = right[:, :n_kept] if basis is None else right[:, :n_kept] @ basis.mT
        yield left.mT[:, :n_kept].clone(), values[:, :n_kept], right.clone()
