import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrize
from torch.optim.swa_utils import AveragedModel

from sklearn_convkernel import (
    analyze_model,
    cap_during_training,
    lipschitz_bound,
    remove_spectral_norm,
    spectral_norm,
)
from sklearn_convkernel.lipschitz._parametrization import SpectralNorm
from tests.lipschitz.references import Function, linear_norm, normal
from tests.spectrum.references import seeded
from tests.spectrum.test_models import Network, batch_norm

SHAPE = (2, 8, 8)
IMAGES = normal(8, *SHAPE).float()
EXAMPLE = IMAGES[:1]


def critic():
    first, second = nn.Conv2d(2, 4, 3, padding=1), nn.Conv2d(4, 4, 4, stride=2, padding=1)
    layers = [seeded(layer, n) for n, layer in enumerate((first, second, nn.Linear(64, 1)))]
    for layer in layers:
        layer.weight.data *= 0.1
        layer.bias.data.fill_(0.01)
    return nn.Sequential(layers[0], nn.ELU(), layers[1], nn.ELU(), nn.Flatten(), layers[2])


def train(model, n_steps, rate=0.003, images=IMAGES):
    """Push for the steepest slope, with two passes before each backward pass as a GAN has."""
    optimizer = torch.optim.Adam(model.parameters(), rate)
    for _ in range(n_steps):
        optimizer.zero_grad()
        (-(model(images[::2]) - model(images[1::2])).float().square().mean()).backward()
        optimizer.step()
    return model


def present_norm(block, shape=SHAPE):
    """With the weights of the mode that the block is in, and any running statistics."""
    frozen = copy.deepcopy(block)
    with parametrize.cached(), torch.no_grad():
        for module in frozen.modules():
            if parametrize.is_parametrized(module):
                assert module.weight.isfinite().all()
        n_inputs = torch.Size(shape).numel()
        outputs = frozen.eval()(torch.eye(n_inputs + 1, n_inputs).view(-1, *shape)).flatten(1)
    return torch.linalg.matrix_norm((outputs[:-1] - outputs[-1]).double(), 2).item()


def uppers(model, example=EXAMPLE, **settings):
    return [row.upper for row in analyze_model(model, example, bounds_only=True, **settings)]


@pytest.mark.parametrize(("rate", "n_steps"), [(0.001, 3), (0.003, 1)])
def test_norms_stay_near_the_target_in_training_and_under_it_in_evaluation(rate, n_steps):
    model = critic()
    parameters = set(model.parameters())
    assert spectral_norm(model, EXAMPLE, 2.0, n_power_iterations=n_steps) is model
    assert set(model.parameters()) == parameters
    for _ in range(4):
        train(model.train(), 10, rate)
        for index, shape in (0, SHAPE), (2, (4, 8, 8)), (5, (64,)):
            assert 1.999 < present_norm(model[index], shape) < 2.02
    assert all(1.999 < upper <= 2 for upper in uppers(model))
    assert 7.9 < lipschitz_bound(model, EXAMPLE) <= 8


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.ConvTranspose2d(2, 4, 3, stride=2, padding=1, output_padding=1, groups=2),
        lambda: nn.Conv2d(2, 2, 3, stride=3, padding=2, dilation=2),
        lambda: nn.Conv2d(2, 6, 2, stride=2),
        lambda: nn.Conv2d(2, 3, 8),
        lambda: nn.Conv2d(2, 2, 3, padding=1, padding_mode="circular", groups=2),
        lambda: nn.Sequential(nn.ReplicationPad2d(3), nn.Conv2d(2, 2, 3)),
        lambda: nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(2, 2, 3, stride=2)),
        lambda: nn.Conv3d(1, 2, 2),
    ],
)
def test_the_estimate_is_that_of_the_true_operator(make):
    block = make()
    layer = seeded(block[-1] if isinstance(block, nn.Sequential) else block)
    shape = (1, *SHAPE) if isinstance(layer, nn.Conv3d) else SHAPE
    spectral_norm(block, torch.zeros(1, *shape), 0.5)
    assert 0.4999 < present_norm(block, shape) < 0.51
    assert 0.499 < linear_norm(block, shape) <= 0.5


@pytest.mark.parametrize(("probability", "least"), [(None, 0.45), (1e-9, 0.99)])
def test_a_reflect_padded_layer_is_the_same_in_both_modes(probability, least, monkeypatch):
    monkeypatch.setattr("sklearn_convkernel.operators._certificate._MOST_ENTRIES", 0)
    monkeypatch.setattr("sklearn_convkernel.lipschitz._blocks._MOST_VALUES", 0)
    block = nn.Sequential(nn.ReflectionPad2d(1), seeded(nn.Conv2d(2, 4, 3)))
    spectral_norm(block, EXAMPLE, failure_probability=probability, random_state=0)
    in_training, evaluated = present_norm(block), present_norm(block.eval())
    assert least < evaluated <= 1
    assert evaluated == pytest.approx(in_training, rel=0.07)
    assert lipschitz_bound(block, EXAMPLE, failure_probability=probability, random_state=1) <= 1


def test_the_gradient_is_that_of_the_weight_over_its_norm():
    layer = seeded(nn.Linear(5, 3)).double()
    weight, direction = layer.weight, normal(3, 5, seed=1)
    [expected] = torch.autograd.grad(
        (direction * weight / torch.linalg.matrix_norm(weight, 2)).sum(), weight
    )
    spectral_norm(layer, torch.zeros(1, 5).double())
    for training in (True, False):
        [found] = torch.autograd.grad((direction * layer.train(training).weight).sum(), weight)
        assert (found - expected).norm() < 0.03 * expected.norm()


def test_a_weight_of_zeros_stays_finite_and_can_start_to_learn():
    layer = nn.Conv2d(2, 2, 3, padding=1, bias=False)
    nn.init.zeros_(layer.weight)
    spectral_norm(layer, EXAMPLE)
    assert not layer.eval().weight.any()
    optimizer = torch.optim.SGD(layer.train().parameters(), 0.1)
    for _ in range(15):
        optimizer.zero_grad()
        F.mse_loss(layer(IMAGES), IMAGES).backward()
        optimizer.step()
    assert 0.99 < present_norm(layer) < 1.1


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_a_folded_batch_norm_cannot_undo_the_constraint(kind):
    block = nn.Sequential(seeded(kind(2, 4, 3, groups=2)), batch_norm(4))
    size = block[0].weight.norm().item()
    train(spectral_norm(block, EXAMPLE, fold_batchnorm=True), 60, 0.02, IMAGES / 30)
    assert 0.999 < present_norm(block) < 1.1
    assert block[0].weight.norm() > 0.95 * size
    assert 0.999 < linear_norm(block, SHAPE) <= 1
    assert 0.999 < linear_norm(remove_spectral_norm(block), SHAPE) <= 1


def test_a_batch_norm_without_a_weight_is_refused_and_nothing_is_changed():
    model = nn.Sequential(nn.Conv2d(2, 2, 1), nn.Conv2d(2, 2, 3), nn.BatchNorm2d(2, affine=False))
    with pytest.raises(ValueError, match=r"after layer '1'.*affine=True"):
        spectral_norm(model, EXAMPLE, fold_batchnorm=True)
    assert not parametrize.is_parametrized(model[0])


def test_every_use_of_a_shared_or_tied_weight_is_held_also_after_removal():
    model, example = Network(), torch.ones(2, 2, 6, 6)
    spectral_norm(model, example, fold_batchnorm=False)(example).sum().backward()
    assert 0.999 < max(uppers(model, example)) <= 1
    remove_spectral_norm(model)
    assert 0.999 < max(uppers(model, example)) <= 1
    assert model.up.weight is model.down.weight
    assert linear_norm(model.unused, (2, 12, 12)) <= 1


def test_the_projections_of_attention_are_held():
    attention, example = (
        nn.MultiheadAttention(4, 2),
        (torch.ones(3, 1, 4), *[torch.ones(5, 1, 4)] * 2),
    )
    spectral_norm(attention, example, 0.5)
    for training, most in (True, 0.51), (False, 0.5):
        queries, others = attention.train(training).in_proj_weight.split([4, 8])
        norms = [torch.linalg.matrix_norm(w.double(), 2) for w in (queries, others)]
        assert 0.499 < max(norms) <= most


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model[0].parametrizations.weight.original.data[0].mul_(9),
        lambda model: train(model, 2, rate=0.1),
        lambda model: model.load_state_dict(
            train(spectral_norm(critic(), EXAMPLE), 2, 1).state_dict()
        ),
        lambda model: model.to(torch.bfloat16),
        lambda model: model.to(torch.float64, memory_format=torch.channels_last),
    ],
)
def test_weights_that_change_in_evaluation_mode_are_certified_again(change):
    model = spectral_norm(critic(), EXAMPLE).eval()
    model(IMAGES)
    change(model)
    assert all(0.96 < upper <= 1 for upper in uppers(model, EXAMPLE.to(model[0].bias)))


def test_unchanged_weights_are_certified_once(monkeypatch):
    model = spectral_norm(critic(), EXAMPLE).eval()
    with torch.inference_mode():
        expected = model(IMAGES)
    monkeypatch.delattr(SpectralNorm, "_certify")
    assert torch.equal(model(IMAGES), expected)


def test_weights_that_have_diverged_are_named():
    model = spectral_norm(critic(), EXAMPLE).eval()
    model[2].parametrizations.weight.original.data[0] = torch.nan
    with pytest.raises(ValueError, match="'2' has NaN"):
        model(IMAGES)


def test_a_loaded_state_goes_on_as_the_saved_model_does():
    model = train(spectral_norm(critic(), EXAMPLE), 3)
    twin = spectral_norm(critic(), EXAMPLE)
    twin.load_state_dict(model.state_dict())
    assert torch.equal(train(twin, 2)(IMAGES), train(model, 2)(IMAGES))


def test_an_averaged_copy_is_certified_and_removed_on_its_own():
    block = nn.Sequential(seeded(nn.Conv2d(2, 4, 3)), batch_norm(4), nn.Conv2d(4, 2, 1))
    averaged = AveragedModel(spectral_norm(block, EXAMPLE, fold_batchnorm=True))
    for _ in range(3):
        averaged.update_parameters(train(block, 2, rate=0.2))
    expected = averaged.eval()(IMAGES)
    plain = remove_spectral_norm(averaged.train().module)
    assert torch.equal(plain.eval()(IMAGES), expected)
    assert [type(layer) for layer in plain] == [nn.Conv2d, nn.BatchNorm2d, nn.Conv2d]
    assert 0.999 < linear_norm(plain[:2], SHAPE) <= 1
    assert not torch.allclose(block.eval()(IMAGES), expected)
    with pytest.raises(ValueError, match="no layer with"):
        remove_spectral_norm(plain)


def test_autocast_leaves_the_norm_in_full_precision():
    model = spectral_norm(critic(), EXAMPLE)
    twin = copy.deepcopy(model)
    for training in (True, False):
        with torch.autocast("cpu"):
            weight = model.train(training)[0].weight
        assert torch.equal(weight, twin.train(training)[0].weight)
    with torch.autocast("cpu"):
        model = spectral_norm(critic(), EXAMPLE)
        model(IMAGES).sum().backward()
    assert all(parameter.grad.any() for parameter in model.parameters())


def test_a_gradient_penalty_has_the_gradient_of_finite_differences():
    model = spectral_norm(critic().double(), EXAMPLE.double())
    for _ in range(100):
        model(EXAMPLE.double())
    direction = normal(4, 2, 3, 3, seed=1)

    def penalty(step):
        moved, images = copy.deepcopy(model), IMAGES.double().requires_grad_()
        weight = moved[0].parametrizations.weight.original
        weight.data += step * direction
        [slopes] = torch.autograd.grad(moved(images).sum(), images, create_graph=True)
        value = (slopes.flatten(1).norm(dim=1) - 1).square().mean()
        return value.item(), (torch.autograd.grad(value, weight)[0] * direction).sum().item()

    assert penalty(0)[1] == pytest.approx((penalty(1e-6)[0] - penalty(-1e-6)[0]) / 2e-6, rel=0.03)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_it_compiles_as_one_graph_in_both_modes():
    block = nn.Sequential(nn.ReflectionPad2d(1), seeded(nn.Conv2d(2, 2, 3)), batch_norm(2))
    model = spectral_norm(
        nn.Sequential(block, seeded(nn.Linear(8, 2))), EXAMPLE, fold_batchnorm=True
    )
    twin = copy.deepcopy(model)
    compiled = torch.compile(twin, fullgraph=True, backend="aot_eager")
    for _ in range(2):
        for each in (model, compiled):
            each.train()(IMAGES).square().sum().backward()
            torch.optim.SGD(each.parameters(), 1e-3).step()
        with torch.no_grad():
            torch.testing.assert_close(compiled.eval()(IMAGES), model.eval()(IMAGES))


@pytest.mark.skipif(not torch.distributed.is_gloo_available(), reason="needs gloo")
def test_two_processes_train_as_one_does_on_both_their_batches(tmp_path):
    command = [sys.executable, "-m", "tests.lipschitz.distributed_worker", str(tmp_path)]
    root = Path(__file__).parents[2]
    workers = [subprocess.Popen([*command, str(rank)], cwd=root) for rank in (0, 1)]
    try:
        assert [worker.wait(timeout=120) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    expected = train(spectral_norm(critic(), EXAMPLE), 5).state_dict()
    for rank in (0, 1):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), expected, atol=1e-4, rtol=0)


def test_norms_by_name_leave_the_other_layers_and_a_second_call_is_refused():
    model = spectral_norm(critic(), EXAMPLE, {"2": 3.0})
    assert [parametrize.is_parametrized(model[n]) for n in (0, 2, 5)] == [False, True, False]
    with pytest.raises(ValueError, match="'2' is parametrized"):
        spectral_norm(model, EXAMPLE)


def test_a_weight_that_the_forward_pass_standardises_is_named():
    model = Function(lambda x: model.last(F.conv2d(x, F.normalize(model.weight))))
    model.weight, model.last = nn.Parameter(normal(2, 2, 3, 3).float()), nn.Conv2d(2, 2, 1)
    with pytest.warns(UserWarning, match="'' .the forward pass computes"):
        spectral_norm(model, EXAMPLE)
    assert parametrize.is_parametrized(model.last)


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
def test_padding_that_copies_costs_little_gain_in_either_mode(mode, monkeypatch):
    monkeypatch.setattr("sklearn_convkernel.operators._certificate._MOST_ENTRIES", 0)
    layer, shape = seeded(nn.Conv2d(2, 2, 3, padding=1, padding_mode=mode)), (2, 16, 16)
    images = normal(4, *shape).float()
    train(spectral_norm(layer, images[:1]), 15, 0.02, images)
    assert 0.999 < present_norm(layer, shape) < 1.1
    assert 0.92 < linear_norm(layer, shape) <= lipschitz_bound(layer, images[:1]) <= 1


def test_a_scale_that_training_can_change_is_refused():
    class Scaled(nn.Conv2d):
        def forward(self, x):
            return self.gain * super().forward(x)

    layer = Scaled(2, 2, 3)
    layer.gain = nn.Parameter(torch.ones(()))
    with pytest.raises(ValueError, match="scale their output by a parameter"):
        spectral_norm(copy.deepcopy(layer), EXAMPLE)
    with pytest.raises(ValueError, match="scale their output by a parameter"):
        cap_during_training(layer, torch.optim.SGD(layer.parameters()), EXAMPLE, max_norm=1.0)
    layer.gain.requires_grad_(False).fill_(3)
    assert 0.99 < linear_norm(spectral_norm(layer, EXAMPLE), SHAPE) <= 1


def test_a_branch_that_is_pushed_against_its_cap_stays_there_at_every_step():
    layers = nn.Conv2d(6, 8, 3, padding=1), nn.Conv2d(8, 8, 1), nn.Conv2d(8, 6, 3, padding=1)
    model = nn.Sequential(*(at for layer in layers for at in (nn.ELU(), seeded(layer))))
    for layer in layers:
        layer.weight.data *= 0.05
    spectral_norm(model, torch.zeros(1, 6, 8, 8), 0.97)
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    for step in range(40):
        z = normal(32, 6, 8, 8, seed=step).float()
        optimizer.zero_grad()
        (z + model(z)).square().mean().backward()
        optimizer.step()
        for layer in layers[step % 3 :: 3]:
            assert 0.9 < present_norm(layer, (layer.in_channels, 8, 8)) / 0.97 < 1.02


@pytest.mark.parametrize(
    ("layer", "sides"),
    [
        (nn.Conv1d(4, 6, 5, stride=2, padding=2), (300,)),
        (nn.Conv2d(4, 6, 4, stride=2, padding=1, groups=2), (24, 18)),
        (nn.Conv2d(4, 4, 3, dilation=2, padding=2, groups=4), (20, 20)),
        (nn.ConvTranspose2d(4, 2, 3, stride=2), (16, 16)),
        (nn.Conv2d(4, 3, 3, padding=1, padding_mode="circular"), (16, 16)),
        (nn.Conv3d(4, 2, 3, stride=(1, 2, 1), padding=1), (8, 10, 9)),
    ],
)
def test_on_large_inputs_a_layer_loses_next_to_nothing_in_evaluation(layer, sides):
    images = normal(4, 4, *sides).float()
    train(spectral_norm(seeded(layer), images[:1]), 5, 0.02, images)
    assert 0.98 < layer.eval().weight.norm() / layer.train().weight.norm() <= 1


@pytest.mark.parametrize(
    "padding", [nn.Identity(), nn.ReflectionPad2d(1)], ids=["zeros", "reflect"]
)
def test_the_size_that_runs_is_certified(padding):
    model = nn.Sequential(
        padding, nn.Conv2d(1, 1, 3, padding=int(isinstance(padding, nn.Identity)))
    )
    nn.init.ones_(model[1].weight)
    small = spectral_norm(model, torch.zeros(1, 1, 8, 8)).eval()(IMAGES[:, :1])
    gains = model(torch.ones(1, 1, 64, 64)) - model(torch.zeros(1, 1, 64, 64))
    assert 0.9 < gains.norm() / 64 <= lipschitz_bound(model, torch.zeros(1, 1, 64, 64)) <= 1
    assert torch.equal(model(IMAGES[:, :1]), small)


@pytest.mark.parametrize("has_norms", [False, True])
def test_a_dncnn_learns_from_torchs_own_weights(has_norms):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        layers = [nn.Conv2d(1, 8, 3, padding=1)]
        for width in (8, 8, 8, 1):
            layers += *[nn.BatchNorm2d(8)] * has_norms, nn.ReLU(), nn.Conv2d(8, width, 3, padding=1)
        model = spectral_norm(nn.Sequential(*layers), EXAMPLE[:, :1], fold_batchnorm=has_norms)
        optimizer = torch.optim.Adam(model.parameters(), 0.003)
        for _ in range(100):
            clean = F.interpolate(torch.rand(16, 1, 2, 2) - 0.5, 8, mode="bilinear")
            optimizer.zero_grad()
            (loss := F.mse_loss(model(clean + 0.1 * torch.randn_like(clean)), clean)).backward()
            optimizer.step()
    # A dead network is left with the images' own variance, 0.046.
    assert loss < 0.1**2


def test_biases_that_were_set_or_trained_stay():
    model = critic()
    assert (spectral_norm(model, EXAMPLE)[0].bias == 0.01).all()
    trained = train(nn.Conv2d(2, 4, 3), 10, 0.03)
    before = trained.bias.clone()
    assert torch.equal(spectral_norm(trained, EXAMPLE).bias, before)


def test_a_batch_norm_that_undoes_a_cap_is_named():
    with pytest.warns(UserWarning, match=r"follows layers \['0'\].*fold_batchnorm=True"):
        spectral_norm(nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4)), EXAMPLE)


@pytest.mark.parametrize("training", [True, False])
def test_function_transforms_copies_and_assignments_work(training):
    model = spectral_norm(critic(), EXAMPLE).train(training)
    expected = torch.autograd.functional.jacobian(model, EXAMPLE)
    torch.testing.assert_close(torch.func.jacrev(model)(EXAMPLE), expected, atol=1e-4, rtol=0)

    def loss(parameters, image):
        return torch.func.functional_call(model, parameters, image[None]).sum()

    each = torch.func.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), IMAGES)
    copy.deepcopy(model)
    model(IMAGES).sum().backward()
    for name, parameter in model.named_parameters():
        assert (each[name].sum(dim=0) - parameter.grad).norm() < 0.01 * parameter.grad.norm()
    model[5].weight = torch.ones(1, 64)
    torch.testing.assert_close(model[5].weight, torch.full((1, 64), 1 / 8))


def test_a_state_of_the_release_with_one_vector_for_each_layer_loads():
    model = train(spectral_norm(critic(), EXAMPLE), 3).eval()
    state = {
        n: torch.ones(2, 2, 8, 8) if "vectors" in n else at for n, at in model.state_dict().items()
    }
    assert "0.parametrizations.weight.0.constraints.0.iteration.vectors" in state
    (twin := spectral_norm(critic(), EXAMPLE).eval()).load_state_dict(state)
    assert torch.equal(twin(IMAGES), model(IMAGES))
