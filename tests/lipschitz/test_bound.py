import copy
import math
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from sklearn_convkernel import lipschitz_bound
from sklearn_convkernel.lipschitz import _blocks
from sklearn_convkernel.recording import _recorder
from tests.lipschitz.references import Function, largest_slope, linear_norm, max_min, normal
from tests.spectrum.references import seeded
from tests.spectrum.test_models import assert_same_state, batch_norm

SHAPE = (4, 4, 4)
EXAMPLE = torch.zeros(1, *SHAPE)


def bound_of(function, example=EXAMPLE):
    return lipschitz_bound(
        function if isinstance(function, nn.Module) else Function(function), example
    )


@pytest.fixture
def rule_by_rule(monkeypatch):
    monkeypatch.setattr(_blocks, "_MOST_VALUES", 0)


@pytest.mark.parametrize(
    "activation",
    [
        *(nn.ReLU(inplace=True), nn.ReLU6(), nn.LeakyReLU(0.2), nn.LeakyReLU(-3), nn.RReLU(2, 3)),
        *(nn.PReLU(init=-1.5), nn.ELU(), nn.ELU(2.5), nn.SELU(), nn.CELU(3), nn.Softplus(2)),
        *(nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.Mish(), nn.Hardswish(), nn.Hardsigmoid()),
        *(nn.Sigmoid(), nn.Tanh(), nn.Hardtanh(), nn.LogSigmoid(), nn.Softshrink()),
        *(nn.Threshold(0.5, 0.5), nn.Dropout(), nn.AlphaDropout()),
        *(nn.Softsign(), Function(lambda x: x * x.sigmoid())),
        *map(Function, (torch.abs, torch.sin, torch.cos, torch.atan, torch.asinh, torch.erf)),
    ],
    ids=repr,
)
def test_an_activation_gets_its_true_slope(activation):
    grid = torch.linspace(-9, 9, 90001, dtype=torch.float64)
    with torch.no_grad():
        values = copy.deepcopy(activation).double().eval()(grid.clone())
    slope = (values.diff() / grid.diff()).abs().max().item()
    assert slope * (1 - 1e-7) <= bound_of(activation) <= slope * (1 + 1e-3)


def write_through_a_view(x):
    y = x.clone()
    y[:, :2].mul_(5)
    return y


def read_a_view_of_what_is_changed_later(x):
    view = (y := x.relu()).view(len(x), -1)
    y *= 3
    return view


def change_the_input_after_its_copy(x):
    y = x.clone()
    x *= 7
    return y


def fill_a_buffer(x):
    out = x.new_empty(len(x), 8, 4, 4)
    out[:, :4], out[:, 4:] = 3 * x, 4 * x.tanh()
    return out


def overwrite_with_constants(x):
    y = x * torch.tensor([9.0, 1, 2, 1]).view(4, 1, 1)
    y[:, 0] = 0
    return y


def change_a_constant_after_its_use(x):
    gain = torch.full((), 6.0)
    y = x * gain
    gain.zero_()
    return y


def swap_the_data(x):
    y = torch.zeros_like(x)
    y.data = 4 * x
    return y


def write_to_out(x):
    torch.mul(x, 3, out=(y := x.new_empty(0)))
    return y.unsqueeze_(1)


def max_min_by_reductions(x):
    pairs = x.unflatten(1, (2, 2))
    return torch.stack([pairs.max(dim=2).values, pairs.amin(dim=2)], dim=2)


@pytest.mark.usefixtures("rule_by_rule")
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (write_through_a_view, 5),
        (read_a_view_of_what_is_changed_later, 3),
        (change_the_input_after_its_copy, 1),
        (fill_a_buffer, 5),
        (overwrite_with_constants, 2),
        (change_a_constant_after_its_use, 6),
        (swap_the_data, 4),
        (write_to_out, 3),
        (lambda x: (y := x.relu()).add_(y), 2),
        (lambda x: x.detach() + x.data + x, 3),
        (torch.inference_mode()(lambda x: F.max_pool1d(x.flatten(2), 2) * torch.tensor(2.0)), 2),
        (lambda x: x[:, :1] + torch.zeros(9, 1, 1), 3),
        (lambda x: x[:, None].expand(-1, 4, -1, -1, -1), 2),
        (lambda x: x.unfold(3, 3, 1), 2**0.5),
        (lambda x: x[:, [0, 0, 0, 1]], 3**0.5),
        (lambda x: x.repeat_interleave(2, dim=2).repeat(1, 1, 1, 2), 2),
        (lambda x: torch.cat([x, x, x, x]), 2),
        (lambda x: torch.cat([3 * x[:, :2], x[:, 2:].relu()], dim=1), 3),
        (lambda x: x.masked_fill(torch.eye(4, dtype=torch.bool), 5), 1),
        (lambda x: torch.where(torch.eye(4) > 0, 2 * x, 3 - x), 2),
        (lambda x: torch.lerp(x, x.relu(), 0.3) / 4, 0.25),
        (lambda x: x.sum(dim=(2, 3)), 4),
        (lambda x: F.adaptive_avg_pool2d(x, 1), 0.25),
        (lambda x: F.avg_pool2d(x, 2, divisor_override=2), 1),
        (lambda x: F.interpolate(x, scale_factor=3), 3),
        (lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), 2),
        (lambda x: F.pixel_unshuffle(F.pixel_shuffle(x, 2), 4), 1),
        (lambda x: F.pad(x, (2, 0, 2, 0), "replicate"), 3),
        (lambda x: F.max_pool2d(x, 2), 1),
        (lambda x: F.max_pool2d(x, 3, 2, 1), 2),
        (lambda x: F.max_pool2d(x, 3, 1, 1), 3),
        (lambda x: F.max_pool2d(x, (1, 2), 1, (0, 1), (1, 2)), 2**0.5),
        (lambda x: F.max_pool3d(x, 3, 2, ceil_mode=True), 8**0.5),
        (lambda x: F.adaptive_max_pool2d(x, (3, 2)), 2**0.5),
        (max_min, 1),
        (max_min_by_reductions, 1),
        (lambda x: torch.cat(torch.aminmax(x, dim=1), dim=1), 1),
        (lambda x: torch.cat([x.amax(1), x.amax(1)], dim=1), 2**0.5),
        (lambda x: torch.cat([x[:, :1].amax(1), x[:, :1].amin(1)], dim=1), 2**0.5),
        (lambda x: torch.cat([x.clamp(max=9), torch.maximum(x, torch.tensor(-9))], dim=1), 2**0.5),
        (lambda x: x.unflatten(1, (2, 2)).sort(dim=2).values, 1),
        (lambda x: x.norm(dim=1), 1),
        (nn.LPPool2d(2, 2), 1),
        (lambda x: F.lp_pool1d(x.flatten(2), 4, 3, stride=1), 3**0.5),
        (lambda x: x - x.mean(1, keepdim=True), 1),
        (lambda x: x.relu().flatten(1).mul_(3), 3),
        (lambda x: x.norm(p=1, dim=1), 2),
    ],
)
def test_the_bound_is_the_known_constant_and_above_a_search(function, expected):
    assert bound_of(function) == pytest.approx(expected, rel=1e-9)
    if len(function(torch.zeros(3, *SHAPE))) == 3:
        assert largest_slope(Function(function), SHAPE, n_points=2) <= expected * (1 + 1e-5)


@pytest.mark.parametrize(
    "layer",
    [
        nn.LayerNorm(4, eps=0.1),
        nn.GroupNorm(2, 4, eps=0.1),
        nn.InstanceNorm2d(4, eps=0.1),
        nn.Sequential(nn.Unflatten(1, (2, 2)), nn.Softmax(dim=2)),
        nn.Sequential(Function(lambda x: x + 9 * torch.eye(4)[0]), nn.LogSoftmax(dim=3)),
    ],
    ids=repr,
)
def test_a_normalisation_gets_the_slope_of_its_steepest_point(layer):
    slope = linear_norm(nn.Sequential(Function(lambda x: x * 1e-4), layer), SHAPE) * 1e4
    assert slope <= bound_of(layer) * (1 + 1e-6) <= 1.001 * slope


@pytest.mark.usefixtures("rule_by_rule")
@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: x @ w[0],
        lambda x, w: w[0] @ x,
        lambda x, w: w @ x[0],
        lambda x, w: x[0] @ w,
        lambda x, w: x @ w[0, 0],
        lambda x, w: w[0] @ x[0, 0, 0],
        lambda x, w: w[0, 0] @ x[0, 0, 0],
        lambda x, w: torch.einsum("nchw,cd->ndhw", x, w[0]),
        lambda x, w: torch.addmm(w[0, 0], x[0, 0], w[0], alpha=-3),
        lambda x, w: (x[0] @ w) * torch.arange(4.0).view(4, 1, 1),
        lambda x, w: F.conv1d(x[0], w[..., :3], padding="same"),
        lambda x, w: (
            F.conv_transpose2d(x, w.view(4, 4, 2, 2), stride=2, groups=2) * w[0, :2].view(8, 1, 1)
        ),
    ],
)
def test_a_product_with_a_constant_gets_the_norm_of_its_matrix(function):
    weight, example = normal(4, 4, 4), EXAMPLE.double()
    matrix = torch.autograd.functional.jacobian(lambda x: function(x, weight), example)
    norm = torch.linalg.matrix_norm(matrix.reshape(-1, 64), 2).item()
    assert norm <= bound_of(lambda x: function(x, weight), example) <= norm * (1 + 1e-6)


def test_residual_blocks_add_one_to_the_bound_of_their_branch():
    branch = nn.Sequential(seeded(nn.Conv2d(4, 4, 1)), batch_norm(4), nn.ReLU()).eval()
    block = Function(lambda x: x + branch(x))
    expected = (1 + linear_norm(branch[:2], SHAPE)) ** 3
    assert bound_of(nn.Sequential(block, block, block)) == pytest.approx(expected)


def test_padding_with_a_second_reader_still_counts_in_a_linear_run():
    def function(x):
        padded = F.pad(x, (3, 3, 3, 3), "replicate")
        return F.avg_pool2d(F.conv2d(padded, torch.ones(1, 1, 3, 3)), 2), 0 * padded.relu()

    norm = linear_norm(Function(lambda x: function(x.float())[0]), (1, 4, 4))
    assert norm <= bound_of(function, EXAMPLE[:, :1]) < 1.5 * norm


def test_an_input_inside_another_object_is_refused():
    with pytest.raises(TypeError, match="inside an object"):
        bound_of(lambda x, box: x + box.y, (EXAMPLE, SimpleNamespace(y=EXAMPLE.clone())))


def test_a_bound_too_large_for_a_float_is_infinite():
    assert bound_of(lambda x: (((x * 1e200).relu() * 1e200).relu()).double()) == math.inf


def test_all_float_inputs_and_all_outputs_count_together():
    @dataclass
    class Output:
        first: torch.Tensor
        rest: dict

    def function(x, y, label):
        return Output(3 * (x + y), {"more": [4 * (x + y) * label]})

    example = EXAMPLE, EXAMPLE, torch.tensor(1)
    assert bound_of(function, example) == pytest.approx(5 * 2**0.5)
    assert bound_of(torch.ones_like) == 0


def add_over_itself(x):
    y = x.clone()
    y[..., 1:] += y[..., :-1]
    return y


def in_a_thread(x):
    with ThreadPoolExecutor(1) as pool:
        return x + pool.submit(torch.mul, x, 100).result()


def through_an_address(x):
    return x + 100 * torch.from_dlpack(torch.utils.dlpack.to_dlpack(x.clone()))


class Counting(nn.Module):
    gain = 1

    def forward(self, x):
        self.gain *= 2
        return self.gain * x


def flip_bits(x):
    y = x.clone()
    y.view(torch.int32)[:, 0].bitwise_not_()
    return y


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x / (x.abs().mT + 1), "div"),
        (lambda x: x / (x.abs() + 0.1), "div"),
        (lambda x: x * x.flip(1).sigmoid(), "mul in the model .*nn.SiLU"),
        (nn.Sequential(nn.ReLU(), nn.GLU(dim=1)), r"glu in module '1' \(GLU\)"),
        (lambda x: 1 / x, "reciprocal"),
        (lambda x: F.normalize(x), "div"),
        (lambda x: x / 0, "infinite"),
        (lambda x: x @ x, "bmm"),
        (lambda x: F.conv2d(x, x), "convolution"),
        (lambda x: F.conv2d(torch.ones(1, 4, 4, 4), x), "convolution"),
        (lambda x: F.conv2d(x, torch.ones(4, 4, 1, 1), x[0, 0, 0]), "convolution.*its bias"),
        (lambda x: F.conv2d(x, torch.full((1, 4, 1, 1), torch.nan)), "NaN"),
        (lambda x: F.scaled_dot_product_attention(x, x, x), "attention"),
        (lambda x: F.prelu(x, x[0, 0, 0]), "prelu"),
        (lambda x: x.clamp(min=x.mean()), "clamp"),
        (torch.exp, "exp"),
        (torch.square, "pow"),
        (torch.sign, "sign"),
        (torch.round, "round"),
        (lambda x: x.div(2, rounding_mode="floor"), "div"),
        (nn.Threshold(1, 0), "threshold"),
        (nn.Hardshrink(), "hardshrink"),
        (nn.Softplus(threshold=1), "softplus"),
        (nn.CELU(-1), "celu"),
        (nn.LayerNorm(4, eps=0), "infinite"),
        (lambda x: x.long().float(), "int64"),
        (lambda x: x.argmax(dim=1), "argmax"),
        (lambda x: torch.where(x > 0, x, 1), "gt"),
        (lambda x: x.gather(1, x.argsort(dim=1)), "sort"),
        (lambda x: x.view(torch.float16), "bits"),
        (lambda x: x.view(torch.float16) * 1, "another dtype"),
        (flip_bits, "bitwise_not"),
        (add_over_itself, "writes over"),
        (lambda x: x if x.sum() < 1e9 else 100 * x, "to Python"),
        (lambda x: x * len(x[x > 1e9]), "to Python"),
        (lambda x: x * (1 + (x.numpy().max() > 1e9)), "numpy"),
        (lambda x: x * (1 + (x.flatten().tolist()[0] > 1e9)), "tolist"),
        (lambda x: x if torch.equal(x, x + 1) else 2 * x, "equal"),
        (F.dropout, "random"),
        (lambda x: F.rrelu(x, training=True), "rrelu"),
        (lambda x: x + torch.randn_like(x), "random"),
        (lambda x: x * (1 + (random.random() < 1e-9)), "random"),
        (lambda x: x * (1 + (np.random.rand() < 1e-9)), "random"),  # noqa: NPY002
        (in_a_thread, "another thread"),
        (through_an_address, "outside torch"),
        (Counting(), "keeps state"),
        (lambda x: None, "no tensor"),
    ],
)
def test_what_has_no_bound_is_named(function, message):
    with pytest.raises(ValueError, match=message):
        bound_of(function)


def test_an_operation_off_the_way_to_the_output_needs_no_bound():
    assert bound_of(lambda x: (x.exp(), x.relu())[1]) == 1


@pytest.mark.parametrize("example", [torch.arange(3), EXAMPLE[:0]])
def test_integer_or_empty_inputs_have_no_slope(example):
    with pytest.raises(ValueError, match="no floating-point values"):
        lipschitz_bound(nn.ReLU(), example)


@pytest.mark.parametrize("probability", [0, 1, -1e-9, "1e-9", math.nan])
def test_a_bad_probability_is_refused(probability):
    with pytest.raises(ValueError, match="failure_probability must be"):
        lipschitz_bound(nn.ReLU(), EXAMPLE, failure_probability=probability)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_model_in_training_is_bounded_as_evaluated_and_left_as_it_was(mode):
    model = nn.Sequential(seeded(nn.Conv2d(4, 4, 3)), batch_norm(4), nn.Dropout(), nn.AvgPool2d(2))
    before, generator = copy.deepcopy(model), torch.get_rng_state()
    with mode():
        bound = lipschitz_bound(model, EXAMPLE)
    assert bound == pytest.approx(linear_norm(model, SHAPE))
    assert_same_state(model, before)
    assert model.training
    assert torch.equal(generator, torch.get_rng_state())


def matrix_norm(function, example):
    """From forward passes in the example's own dtype and layout, which pick torch's kernel."""
    columns = []
    for place in np.ndindex(*example.shape):
        unit = torch.zeros_like(example)
        unit[place] = 1
        columns.append(function(unit).flatten())
    return torch.linalg.matrix_norm(torch.stack(columns).double(), 2).item()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("example", "factor"),
    [
        (torch.zeros(1, 2, 8), 2.1),
        (torch.zeros(1, 2, 9), 1.1),
        (torch.zeros(1, 1, 3, 2, 2), 2.3),
        (torch.zeros(1, 1, 3, 2), 2.3),
        (torch.zeros(1, 1, 2, 60), 2.3),
        (torch.zeros(1, 4, 1, 60).to(memory_format=torch.channels_last), (1, 2.01)),
    ],
)
def test_nearest_upsampling_counts_the_copies_of_the_forward_pass(example, factor, dtype):
    layer, example = nn.Upsample(scale_factor=factor), example.to(dtype)
    norms = [matrix_norm(layer, at) for at in (example, example.contiguous())]
    assert bound_of(layer, example) == pytest.approx(max(norms))


@pytest.mark.parametrize(("sides", "size"), [((6, 4), (2, 5)), ((7, 3), (2, 3)), ((3, 3), (3, 3))])
def test_antialiased_bicubic_resizing_gets_the_norm_of_its_matrix(sides, size):
    def function(x):
        return F.interpolate(x, size, mode="bicubic", align_corners=True, antialias=True)

    example = torch.zeros(1, 1, *sides, dtype=torch.float64)
    assert bound_of(function, example) == pytest.approx(matrix_norm(function, example))


def test_an_interpolation_with_a_wrong_backward_pass_gets_no_wrong_bound():
    def function(x):
        return F.interpolate(x, (3, 1), mode="bilinear", align_corners=True, antialias=True)

    example = torch.zeros(1, 1, 5, 2)
    try:
        outcome = bound_of(function, example)
    except ValueError as error:
        outcome = str(error)
    is_named = isinstance(outcome, str) and "upsample_bilinear2d_aa" in outcome
    assert is_named or outcome >= matrix_norm(function, example) * (1 - 1e-6)


@pytest.mark.usefixtures("rule_by_rule")
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.rot90(1, (2, 3)),
        lambda x: torch.addcmul(torch.ones(4), torch.arange(4.0), x, value=-2),
        lambda x: torch.addcmul(x, x, torch.tensor(3.0)),
        lambda x: (x * 1e170).relu() * 1e-170,
        lambda x: (((x * 1e100).relu() * 1e100).relu() * 1e-100).relu() * 1e-100,
    ],
)
def test_rotations_and_scalings_of_any_size_are_not_underestimated(function):
    assert bound_of(function, EXAMPLE.double()) >= largest_slope(
        Function(function), SHAPE, n_points=2
    ) * (1 - 1e-6)


@pytest.mark.parametrize("build", [torch.tensor, torch.as_tensor, torch.Tensor, EXAMPLE.new_tensor])
def test_a_tensor_built_from_a_list_of_varying_values_is_refused(build):
    with pytest.raises(ValueError, match="to Python"):
        bound_of(lambda x: x * build([x.max().clamp(min=50)]))


def test_a_model_is_bounded_as_its_own_eval_method_leaves_it():
    class Rescaling(nn.Module):
        gain = 1

        def train(self, mode=True):
            self.gain = 1 if mode else 5
            return super().train(mode)

        def forward(self, x):
            return self.gain * x

    model = Rescaling()
    assert bound_of(nn.Sequential(model)) == 5
    assert (model.gain, model.training) == (1, True)


def conjugate_difference(x):
    z = torch.view_as_complex(x[..., :2].contiguous())
    return z.imag - z.conj().imag


def write_to_a_flat_view(x):
    x.flatten(1).mul_(3)
    return x


def write_to_a_contiguous_copy(x):
    (h := x.relu()).transpose(0, 1).contiguous().mul_(0.1)
    return h


@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (conjugate_difference, "conjugate"),
        (write_to_a_flat_view, "a view for some inputs"),
        (write_to_a_contiguous_copy, "a view for some inputs"),
    ],
)
def test_what_the_examples_memory_would_hide_is_refused(function, message, order):
    with pytest.raises(ValueError, match=message):
        bound_of(function, EXAMPLE[:1].clone(memory_format=order))


@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
def test_upsampling_is_bounded_for_either_order_in_memory(order):
    example = torch.zeros(1, 4, 80, 80).to(memory_format=order)
    assert bound_of(nn.Upsample(scale_factor=1.01), example) == 2


def test_a_torch_that_hides_operations_from_the_recorder_is_refused(monkeypatch):
    monkeypatch.setattr(_recorder._Recorder, "_write", lambda *_: None)
    with pytest.raises(RuntimeError, match="cannot see all"):
        _recorder.check_recorder.__wrapped__()
