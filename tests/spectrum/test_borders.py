"""The certificate for reflect and replicate padding, against the matrix of the real layer."""

import numpy as np
import pytest
import torch
from torch import nn

from sklearn_convkernel import SpectralNormProjector, analyze_model, spectral_norm_bound
from sklearn_convkernel.operators import _certificate
from tests.spectrum.references import seeded, true_norm


@pytest.fixture(autouse=True)
def as_large(monkeypatch):
    monkeypatch.setattr(_certificate, "_MOST_ENTRIES", 0)


def padded_layer(seed):
    """A float64 layer with uneven taps, which stretch at the borders, and a size to run it at."""
    rng = np.random.default_rng(seed)
    n_axes, groups = rng.choice([1, 2, 2]), int(rng.choice([1, 1, 2]))
    taps = rng.integers(2, 6 if n_axes == 1 else 4, n_axes)
    dilation = rng.integers(1, 3 if n_axes == 1 else 2, n_axes)
    reach = dilation * (taps - 1)
    stride, padding = rng.integers(1, 3, n_axes), rng.integers(1, reach + 1)
    layer = getattr(nn, f"Conv{n_axes}d")(
        2,
        2 * int(rng.integers(1, 3)),
        *(values.tolist() for values in (taps, stride, padding, dilation)),
        groups,
        padding_mode=str(rng.choice(["reflect", "replicate"])),
        dtype=torch.float64,
    )
    seeded(layer, seed).weight.data.pow_(int(rng.choice([1, 2, 3])))
    return layer, tuple((6 * reach + rng.integers(5, size=n_axes)).tolist())


def certificate(layer, size):
    example = torch.zeros(1, layer.in_channels, *size, dtype=torch.float64)
    [row] = analyze_model(layer, example, bounds_only=True)
    return row.upper


@pytest.mark.parametrize("seed", range(24))
def test_the_certificate_is_true_and_near_the_norm(seed):
    layer, size = padded_layer(seed)
    norm = true_norm(layer, size)
    assert norm <= certificate(layer, size) <= min(1.3 * norm, spectral_norm_bound(layer, size))


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
@pytest.mark.parametrize("tap", [(0, 0), (0, 2), (2, 0), (2, 2), (1, 0), (2, 1)])
def test_a_shift_towards_any_corner_or_edge_is_seen(tap, mode):
    layer = seeded(nn.Conv2d(1, 1, 3, padding=1, padding_mode=mode).double())
    layer.weight.data[0, 0][tap] = 6
    norm = true_norm(layer, (12, 13))
    assert norm <= certificate(layer, (12, 13)) <= 1.15 * norm


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
def test_a_capped_layer_keeps_its_gain(mode):
    layer = seeded(nn.Conv2d(2, 2, 3, padding=1, padding_mode=mode).double())
    cap = true_norm(layer, (16, 16)) / 2
    projector = SpectralNormProjector(cap, input_size=16)
    assert 0.85 * cap < true_norm(projector.fit_transform(layer), (16, 16)) <= cap
    assert projector.relative_distance_ <= 1 - cap / certificate(layer, (16, 16)) + 1e-9
