"""Layers as the forward pass really runs them: padded, scaled, computed or called as functions."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from sklearn_convkernel import analyze_model, cap_during_training, project_model
from sklearn_convkernel.plot import ModelNormsDisplay
from tests.lipschitz.references import Function, linear_norm, normal
from tests.spectrum.references import seeded, true_norm
from tests.spectrum.test_bad_input import Doubled
from tests.spectrum.test_models import EXAMPLE, batch_norm
from tests.spectrum.test_unusual_models import Wired, conv

SHAPE = (2, 6, 6)


def copy_into_a_frame(x):
    frame = x.new_ones(len(x), 2, 9, 8)
    frame[..., 1:7, 1:7], frame[..., 7:, 1:7] = x, x[..., :1, :]
    return frame


@pytest.mark.usefixtures("either_route")
@pytest.mark.parametrize("settings", [{}, {"padding": 1, "stride": 2}])
@pytest.mark.parametrize(
    "padding",
    [
        nn.ReflectionPad2d(1),
        nn.ReplicationPad2d(3),
        nn.CircularPad2d(1),
        nn.ConstantPad2d((0, 1, 2, 1), 5.0),
        nn.Sequential(nn.ReflectionPad2d(2), nn.Dropout(), nn.ReplicationPad2d((1, 0, 0, 2))),
        Function(lambda x: F.pad(F.pad(x, (1, 1, 0, 0), "circular"), (0, 0, 1, 1))),
        Function(lambda x: F.pad(x.flip(3), (2, 1, 1, 0), "reflect").contiguous()),
        Function(lambda x: torch.cat([x[..., -1:], x, x[..., :1]], dim=3)),
        Function(lambda x: torch.cat([x[:, :, :2].flip(2), x], dim=2)),
        Function(lambda x: x[:, :, [0, 0, 1, 2, 3, 4, 5, 5]]),
        Function(copy_into_a_frame),
    ],
)
def test_padding_is_part_of_the_convolution_after_it(padding, settings):
    block = nn.Sequential(padding, seeded(nn.Conv2d(2, 2, 3, **settings)))
    report, norm = analyze_model(block, EXAMPLE), linear_norm(block, SHAPE)
    [row] = report
    assert (row.input_size, report.skipped) == ((6, 6), {})
    assert row.lower <= norm <= row.upper
    assert row.spectral_norm == pytest.approx(norm, rel=1e-4)
    assert linear_norm(project_model(block, EXAMPLE, 0.3), SHAPE) <= 0.3


def test_padding_before_a_transposed_convolution_cannot_defeat_its_cap():
    block = nn.Sequential(nn.ReplicationPad2d(2), seeded(nn.ConvTranspose2d(2, 2, 3, stride=2)))
    assert "padding" in analyze_model(block, EXAMPLE).skipped["1"]
    assert 0.4 < linear_norm(project_model(block, EXAMPLE), SHAPE) <= 1


def test_upsampling_by_copies_is_no_padding():
    doubling = Function(lambda x: x.repeat_interleave(2, dim=3))
    block = nn.Sequential(doubling, nn.ReflectionPad2d(1), seeded(nn.Conv2d(2, 2, 3)))
    [row] = analyze_model(block, EXAMPLE)
    assert row.input_size == (6, 12)
    assert row.spectral_norm == pytest.approx(linear_norm(block[1:], (2, 6, 12)))


@pytest.mark.parametrize("mode", ["reflect", "zeros"])
def test_the_probabilistic_bound_is_within_one_percent_and_keeps_the_gain(mode, monkeypatch):
    monkeypatch.setattr("sklearn_convkernel.operators._certificate._MOST_ENTRIES", 0)
    layer = seeded(nn.Conv2d(4, 8, 3, padding=1, padding_mode=mode, groups=2))
    example, settings = torch.zeros(1, 4, 7, 7), {"failure_probability": 1e-9, "random_state": 0}
    report, norm = analyze_model(layer, example, **settings), true_norm(layer, (7, 7))
    assert norm <= report[0].upper <= 1.01 * norm < analyze_model(layer, example)[0].upper
    assert "probabilistic" in str(report)
    assert 0.99 < true_norm(project_model(layer, example, **settings), (7, 7)) <= 1


class Standardised(nn.Conv2d):
    """Pads as TensorFlow does, and standardises its weight."""

    def forward(self, x):
        weight = F.batch_norm(self.weight.flatten(1)[None], None, None, training=True)
        return F.conv2d(F.pad(x, (0, 1, 0, 1)), weight.view_as(self.weight), self.bias, 2)


def test_a_computed_weight_is_analysed_and_named_as_not_capped():
    model = nn.Sequential(seeded(Standardised(2, 2, 3)), conv())
    report = analyze_model(model, EXAMPLE)
    assert (report[0].type, report[0].input_size, report.skipped) == ("Standardised", (6, 6), {})
    assert report[0].spectral_norm == pytest.approx(linear_norm(model[0], SHAPE))
    with pytest.warns(UserWarning, match=r"'0' \(the forward pass computes"):
        project_model(model, EXAMPLE)
    with pytest.raises(ValueError, match=r"\['0'\]"):
        project_model(model, EXAMPLE, {"0": 1})


def test_a_subclass_that_scales_its_output_is_capped_with_that_scale():
    layer = seeded(Doubled(2, 2, 3))
    assert analyze_model(layer, EXAMPLE)[0].spectral_norm == pytest.approx(
        linear_norm(layer, SHAPE)
    )
    assert 0.99 < linear_norm(project_model(layer, EXAMPLE), SHAPE) <= 1


def test_anything_else_that_a_subclass_does_is_named():
    class Steep(nn.Conv2d):
        def forward(self, x):
            return super().forward(3 * x)

    assert "mul" in analyze_model(Steep(2, 2, 3), EXAMPLE).skipped[""]
    with pytest.warns(UserWarning, match="also runs mul"):
        project_model(Steep(2, 2, 3), EXAMPLE)


@pytest.mark.parametrize(
    "run",
    [
        lambda m, x: F.conv2d(x, m.kernel, stride=2, padding=1),
        lambda m, x: F.conv2d(x, m.kernel[1:].transpose(2, 3)),
        lambda m, x: F.conv_transpose2d(x, m.kernel.transpose(0, 1)),
        lambda m, x: x @ m.kernel.view(6, 9),
        lambda m, x: F.linear(x.transpose(1, 2), m.kernel.view(9, 6)),
        lambda m, x: m.kernel.view(9, 6) @ x,
    ],
)
def test_a_functional_call_is_analysed_and_capped(run):
    model = Wired(run)
    model.kernel = nn.Parameter(normal(3, 2, 3, 3).float())
    [row] = analyze_model(model, EXAMPLE)
    assert (row.name, row.spectral_norm) == ("kernel", pytest.approx(linear_norm(model, SHAPE)))
    assert 0.99 < linear_norm(project_model(model, EXAMPLE, {"kernel": 1}), SHAPE) <= 1


def test_a_fixed_filter_is_analysed_and_left_as_it_is():
    blur = Wired(lambda m, x: F.conv2d(x, m.taps, groups=2))
    blur.register_buffer("taps", torch.ones(2, 1, 2, 2))
    model = nn.Sequential(blur, conv())
    assert analyze_model(model, EXAMPLE)[0].spectral_norm == pytest.approx(linear_norm(blur, SHAPE))
    with pytest.warns(UserWarning, match=r"'0.taps' \(its filter is fixed"):
        assert project_model(model, EXAMPLE)[0].taps.eq(1).all()


def test_the_projections_of_a_transformer_are_analysed_and_capped():
    block, example = (
        nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval(),
        torch.ones(1, 3, 4),
    )
    report = analyze_model(block, example)
    names = ["self_attn.in_proj_weight", "self_attn.out_proj", "linear1", "linear2"]
    assert [row.name for row in report] == names
    assert "attention" in report.skipped["self_attn"]
    capped = project_model(block, example, 0.3)
    assert 0.299 < torch.linalg.matrix_norm(capped.self_attn.in_proj_weight.double(), 2) <= 0.3


def test_a_model_that_casts_its_weights_is_capped():
    model = Wired(torch.autocast("cpu")(lambda m, x: m.conv(x)), conv=conv())
    assert 0.99 < true_norm(project_model(model, EXAMPLE).conv, (6, 6)) <= 1


def test_a_layer_on_a_constant_is_found_with_its_padding():
    layer = seeded(nn.Conv2d(2, 2, 3, padding=1, padding_mode="circular"))
    [row] = analyze_model(
        Wired(lambda m, x: x + m.conv(torch.ones(1, 2, 6, 6)), conv=layer), EXAMPLE
    )
    assert row.spectral_norm == pytest.approx(true_norm(layer, (6, 6)))


def test_whatever_can_stretch_and_has_no_row_is_listed():
    modules = nn.InstanceNorm2d(2), nn.Upsample(scale_factor=2), nn.MaxPool2d(3), nn.GELU()
    calls = Wired(lambda m, x: F.interpolate(m.conv(x), scale_factor=2) + 1, conv=conv())
    skipped = analyze_model(
        nn.Sequential(*modules, calls, nn.ReLU(), nn.Flatten()), EXAMPLE
    ).skipped
    assert list(skipped) == ["0", "1", "2", "3", "4"]
    assert skipped["4"] == "it also runs upsample_nearest2d, which no row counts"


class NormAndActivation(nn.BatchNorm2d):
    def __init__(self, activation):
        super().__init__(2)
        self.act = activation

    def forward(self, x):
        return self.act(super().forward(x))


def test_a_steep_activation_inside_a_folded_batch_norm_is_named():
    model = nn.Sequential(conv(), NormAndActivation(nn.Hardswish()))
    report = analyze_model(model, EXAMPLE, fold_batchnorm=True)
    assert report[0].batch_norm == "1"
    assert report.skipped["1"] == "only its norm is folded, not hardswish"
    with pytest.warns(UserWarning, match="not hardswish"):
        project_model(model, EXAMPLE, fold_batchnorm=True)
    model[1].act = nn.ReLU()
    assert not analyze_model(model, EXAMPLE, fold_batchnorm=True).skipped


def test_a_frozen_batch_norm_is_folded():
    norm = pytest.importorskip("torchvision.ops").FrozenBatchNorm2d(2)
    norm.running_var[:] = torch.tensor([0.1, 3])
    block = nn.Sequential(conv(), norm)
    [row] = analyze_model(block, EXAMPLE, fold_batchnorm=True)
    assert (row.batch_norm, row.spectral_norm) == ("1", pytest.approx(linear_norm(block, SHAPE)))


@pytest.mark.parametrize("affine", [True, False])
def test_a_cap_in_training_holds_with_the_batch_norm_folded(affine):
    block = nn.Sequential(conv(), batch_norm(2) if affine else nn.BatchNorm2d(2, affine=False))
    optimizer, images = torch.optim.Adam(block.parameters(), 0.01), normal(8, *SHAPE).float() / 30
    cap_during_training(block, optimizer, EXAMPLE, every=30, fold_batchnorm=True)
    for _ in range(60):
        optimizer.zero_grad()
        (-block(images).square().mean()).backward()
        optimizer.step()
    assert 0.99 < linear_norm(block, SHAPE) <= 1
    if affine:
        # The running statistics are still those of the layer.
        torch.testing.assert_close(block.eval()(images), block.train()(images), atol=0.01, rtol=0.1)


def test_bounds_only_gives_the_same_upper_bounds_and_nothing_else():
    model = nn.Sequential(conv(), nn.Flatten(), seeded(nn.Linear(800, 2)))
    example = torch.zeros(1, 2, 20, 20)
    full, quick = (analyze_model(model, example, bounds_only=only) for only in (False, True))
    assert [row.upper for row in quick] == [row.upper for row in full]
    assert all(math.isnan(row.spectral_norm) and row.lower == 0 for row in quick)
    assert str(quick).split("\n")[0].split() == ["layer", "type", "weight", "input", "upper"]
    [line] = ModelNormsDisplay.from_report(quick).ax_.lines
    np.testing.assert_array_equal(line.get_xdata(), [row.upper for row in quick])
