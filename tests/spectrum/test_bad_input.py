import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from torch import nn

from sklearn_convkernel import (
    ConvSpectrumAnalyzer,
    SpectralNormProjector,
    analyze_model,
    cap_during_training,
    spectral_norm_bound,
)
from sklearn_convkernel.plot import SpectraDisplay

BANK = np.ones((2, 2, 3, 3))
both_classes = pytest.mark.parametrize("cls", [ConvSpectrumAnalyzer, SpectralNormProjector])


class Doubled(nn.Conv2d):
    def forward(self, images):
        return 2 * super().forward(images)


def with_nan():
    layer = nn.Conv2d(2, 2, 3)
    layer.weight.data[0, 0, 0, 0] = torch.nan
    return layer


@both_classes
@pytest.mark.parametrize(
    ("X", "settings", "message"),
    [
        (BANK * np.nan, {}, "NaN"),
        (torch.full((2, 2, 3, 3), torch.inf), {}, "infinity"),
        (with_nan(), {}, "NaN"),
        (BANK * 1j, {}, "real"),
        (BANK[:0], {}, "shape"),
        (nn.Conv2d(2, 2, 3, device="meta"), {}, "meta"),
        (BANK[0], {}, "1-D filter or a stack"),
        (BANK[None], {}, "3-D filter or a stack"),
        (BANK, {"input_size": (4, 4, 4)}, "do not fit input_size"),
        (BANK, {"filter_shape": (2, 2, 3, 4)}, "neither a filter"),
        (np.ones((3, 9)), {}, "set filter_shape"),
        (np.ones((3, 3)), {}, "one 2-D kernel"),
        (np.ones((3, 27)), {}, "set filter_shape"),
        (nn.Linear(4, 3).weight, {}, "Linear weight"),
        (BANK, {"input_size": 2, "padding": "valid"}, "cannot run on an input side of 2"),
        (BANK, {"input_size": 1, "padding_mode": "reflect"}, "cannot run"),
        (BANK, {"input_size": 0}, "input_size must be"),
        (BANK, {"stride": (1, 2, 3)}, "stride must be"),
        (BANK, {"dilation": 1.5}, "dilation must be"),
        (BANK, {"dilation": 10**9}, "dilation=1000000000"),
        (BANK, {"padding": 10**9}, "pad up to"),
        (nn.Conv2d(2, 2, 3), {"stride": 2}, "own geometry.*stride=2"),
        (nn.Linear(2, 2), {"transposed": True}, "own geometry"),
        (BANK, {"padding": -1}, "padding must be"),
        (BANK, {"padding": "full"}, "padding"),
        (BANK, {"padding_mode": "wrap"}, "padding_mode must be"),
        (BANK, {"groups": 3}, "does not divide"),
        (BANK, {"output_padding": 1}, "needs transposed"),
        (BANK, {"transposed": True, "padding_mode": "circular"}, "as in torch"),
        (BANK, {"method": "svd"}, "method must be"),
        (BANK, {"device": "cuda:99"}, "CUDA"),
        (nn.Sequential(nn.Conv2d(2, 2, 3)), {}, "analyze_model"),
        (Doubled(2, 2, 3), {}, "replaces the forward"),
        (nn.LazyConv2d(2, 3), {}, "lazy"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named_and_leaves_the_estimator_usable(cls, X, settings, message):
    estimator = cls(input_size=4)
    before, defaults = estimator.fit_transform(BANK), estimator.get_params()
    with pytest.raises((ValueError, TypeError), match=message):
        estimator.set_params(**settings).fit(X)
    assert_array_equal(estimator.set_params(**defaults).transform(BANK), before)


@both_classes
@pytest.mark.parametrize("other", [np.ones((2, 2, 1, 9)), nn.Conv2d(2, 2, 5)])
def test_another_filter_shape_is_refused(cls, other):
    with pytest.raises(ValueError, match=r"shape \(2, 2, 3, 3\)"):
        cls(input_size=6).fit(BANK).transform(other)


@pytest.mark.parametrize("max_norm", [0, -1, np.nan, np.inf, None])
def test_a_cap_must_be_a_positive_number(max_norm):
    with pytest.raises(ValueError, match="max_norm must be"):
        SpectralNormProjector(max_norm).fit(BANK)


@pytest.mark.parametrize(
    ("settings", "way_out"),
    [
        ({"input_size": 2000, "method": "exact"}, "method='circulant'"),
        ({"input_size": 10**6}, "n_values"),
        ({"input_size": 10**6, "n_values": 1}, "spectral_norm_bound"),
        ({"input_size": 10**6, "n_values": 1, "method": "circulant"}, "input_size"),
    ],
)
def test_a_request_too_large_for_memory_is_refused_at_once(settings, way_out):
    with pytest.raises(MemoryError, match=way_out):
        ConvSpectrumAnalyzer(**settings).fit(BANK)


def test_a_figure_too_large_for_memory_names_a_way_out_that_it_has():
    with pytest.raises(MemoryError, match="Use a smaller size"):
        SpectraDisplay.from_filter(BANK, 2000)


@pytest.mark.parametrize("example", [(1, 2, 6, 6), np.zeros((1, 2, 6, 6), np.float32)])
def test_an_example_that_the_model_cannot_take_is_explained(example):
    with pytest.raises(TypeError, match="not a shape, nor a NumPy array"):
        analyze_model(nn.Conv2d(2, 2, 3), example)


def test_the_optimizer_of_another_model_is_refused_before_anything_is_capped():
    layer, optimizer = nn.Conv2d(2, 2, 3), torch.optim.SGD(nn.Conv2d(2, 2, 3).parameters())
    before = layer.weight.clone()
    with pytest.raises(ValueError, match="none of the model's parameters"):
        cap_during_training(layer, optimizer, torch.zeros(1, 2, 6, 6), max_norm=0.01)
    assert torch.equal(layer.weight, before)


def test_a_parametrized_layer_is_not_projected():
    with pytest.raises(ValueError, match="parametrized"):
        SpectralNormProjector().fit(nn.utils.parametrizations.weight_norm(nn.Conv2d(2, 2, 3)))


def test_a_layer_takes_no_second_geometry():
    with pytest.raises(TypeError, match="leave out stride"):
        spectral_norm_bound(nn.Conv2d(2, 2, 3), stride=2)
