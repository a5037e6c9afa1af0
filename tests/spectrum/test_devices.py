"""Limits of GPUs, on the simulated card."""

import pytest
import torch
from torch import nn

from sklearn_convkernel import (
    ConvSpectrumAnalyzer,
    SpectralNormProjector,
    certified_radius,
    lipschitz_bound,
)
from sklearn_convkernel.operators import _tensors
from tests.lipschitz.references import normal
from tests.simulated_cuda import on_card, simulated_cuda
from tests.spectrum.references import seeded


@pytest.fixture
def batches_on_card(monkeypatch):
    """The number of matrices in each decomposition that runs on the card, by function."""
    batches = {name: [] for name in ("eigh", "eigvalsh", "svdvals")}
    for name, sizes in batches.items():
        function = getattr(torch.linalg, name)

        def counting(matrices, function=function, sizes=sizes):
            sizes.extend([matrices.shape[:-2].numel()] * on_card(matrices))
            return function(matrices)

        monkeypatch.setattr(torch.linalg, name, counting)
    return batches


@pytest.mark.parametrize(
    "estimator",
    [ConvSpectrumAnalyzer(24, method="circulant"), SpectralNormProjector(input_size=24)],
)
def test_no_batch_of_eigenproblems_is_too_large(estimator, batches_on_card, monkeypatch):
    assert _tensors._MOST_BATCHED_EIGH < 32000 / 4
    monkeypatch.setattr(_tensors, "_MOST_BATCHED_EIGH", 12)
    weights = normal(2, 2, 3, 3)
    expected = estimator.set_params(device="cpu").fit_transform(weights)
    with simulated_cuda():
        found = estimator.set_params(device="cuda").fit_transform(weights)
    assert max(batches_on_card["eigh"] + batches_on_card["eigvalsh"]) == 12
    torch.testing.assert_close(found, expected)


def test_dead_channels_and_the_iteration_loop_no_decomposition_on_the_card(batches_on_card):
    layer = seeded(nn.Conv2d(2, 2, 3, padding=1))
    layer.weight.data[:, 0] = 0
    with simulated_cuda():
        analyzer = ConvSpectrumAnalyzer(20, method="circulant", device="cuda").fit(layer)
        assert analyzer.spectral_norm_ == pytest.approx(analyzer.singular_values_[0, 0], rel=0.05)
    assert (batches_on_card["eigh"], batches_on_card["svdvals"]) == ([], [])


def test_float64_work_leaves_a_device_that_has_none():
    class OnMps:
        device = torch.device("mps")

        def to(self, device):
            return device

    assert _tensors.where_float64_runs(OnMps()) == torch.device("cpu")


def test_a_model_on_the_host_is_bounded_on_the_card():
    layers = nn.ReflectionPad2d(1), seeded(nn.Conv2d(2, 2, 3)), nn.ReLU(), nn.AvgPool2d(6)
    model = nn.Sequential(*layers, nn.Flatten(), seeded(nn.Linear(18, 3)))
    images, settings = (
        normal(2, 2, 18, 18).float(),
        {"failure_probability": 0.01, "random_state": 0},
    )
    expected = lipschitz_bound(model, images[:1], **settings), certified_radius(model, images)
    with simulated_cuda() as card:
        found = lipschitz_bound(model, images[:1], **settings), certified_radius(model, images)
    assert card.n_operations_on_card > 0
    torch.testing.assert_close(found, expected)
