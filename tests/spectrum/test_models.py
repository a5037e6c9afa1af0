import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from sklearn_convkernel import analyze_model, cap_during_training, project_model
from sklearn_convkernel.operators._projection import Cap
from sklearn_convkernel.plot import ModelNormsDisplay
from tests.spectrum.references import seeded, true_norm
from tests.spectrum.test_bad_input import Doubled

EXAMPLE = torch.ones(2, 2, 6, 6)


def batch_norm(channels):
    norm = seeded(nn.BatchNorm2d(channels))
    norm.running_var = torch.linspace(0.1, 2, channels)
    return norm


class Network(nn.Module):
    """Has a layer at two sizes, a tied weight, a layer that never runs, and side effects."""

    def __init__(self):
        super().__init__()
        self.shared = seeded(nn.Conv2d(2, 2, 3, padding=1), 1)
        self.down = seeded(nn.Conv2d(2, 4, 3, stride=2, padding=1), 2)
        self.norm = batch_norm(4)
        self.up = nn.ConvTranspose2d(4, 2, 3, padding=1)
        self.up.weight = self.down.weight
        self.unused = seeded(nn.Conv2d(2, 2, 3), 3)
        self.head = seeded(nn.Linear(18, 3), 4)
        self.register_buffer("n_calls", torch.zeros(()))

    def forward(self, images, gain=1):
        self.n_calls += 1
        self.noise = torch.rand(1)
        hidden = self.shared(self.shared(images.mul_(2 * gain)))
        hidden = self.shared(input=self.up(self.norm(self.down(hidden))))
        return self.head(hidden.flatten(1))


def assert_same_state(model, other):
    torch.testing.assert_close(
        model.state_dict(), other.state_dict(), rtol=0, atol=0, equal_nan=True
    )


def norm_of(function, shape):
    matrix = torch.autograd.functional.jacobian(function, torch.zeros(1, *shape), vectorize=True)
    return torch.linalg.matrix_norm(matrix.reshape(-1, np.prod(shape)).double(), 2).item()


@pytest.mark.parametrize("example", [EXAMPLE, (EXAMPLE, 2), {"images": EXAMPLE}])
def test_the_report_has_each_layer_at_each_size(example):
    model = Network()
    report = analyze_model(model, example)
    assert [(row.name, row.input_size) for row in report] == [
        ("shared", (6, 6)),
        ("shared", (3, 3)),
        ("down", (6, 6)),
        ("up", (3, 3)),
        ("head", ()),
    ]
    for row in report.rows[:-1]:
        expected = true_norm(model.get_submodule(row.name), row.input_size)
        assert row.lower <= expected <= row.upper == pytest.approx(row.spectral_norm)
    for row in report.rows[2], report.rows[4]:
        matrix = model.get_submodule(row.name).weight.flatten(1)
        assert row.reshaped_norm == pytest.approx(torch.linalg.matrix_norm(matrix, 2).item())
    assert list(report.skipped) == ["norm", "unused"]
    assert "Skipped, it did not run on the example: unused" in str(report)
    assert list(report.to_frame()["upper"]) == [row.upper for row in report]
    assert pickle.loads(pickle.dumps(report)) == report


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_the_forward_pass_leaves_no_trace(mode):
    model, example = Network(), EXAMPLE.clone()
    model.head.eval()
    model.unused = parametrizations.spectral_norm(model.unused)
    before, generator = copy.deepcopy(model), torch.get_rng_state()
    with mode():
        analyze_model(model, example, fold_batchnorm=True)
        with pytest.raises(RuntimeError):
            analyze_model(model, example[..., :3])
    assert_same_state(model, before)
    assert torch.equal(example, EXAMPLE)
    assert torch.equal(torch.get_rng_state(), generator)
    assert (model.training, model.head.training, hasattr(model, "noise")) == (True, False, False)
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_a_following_batch_norm_is_folded(kind):
    model = nn.Sequential(seeded(kind(2, 6, 3, stride=2, groups=2)), batch_norm(6)).eval()
    model[1].weight.data[0] = 0
    [row] = analyze_model(model, EXAMPLE, fold_batchnorm=True)
    assert (row.spectral_norm, row.batch_norm) == (pytest.approx(norm_of(model, (2, 6, 6))), "1")
    capped = project_model(model, EXAMPLE, fold_batchnorm=True)
    assert 0.99 < norm_of(capped, (2, 6, 6)) <= 1
    assert_same_state(capped[1], model[1])


def test_a_batch_norm_is_not_folded_across_an_activation_or_onto_another_axis():
    across = nn.Sequential(nn.Conv2d(2, 4, 3), nn.ReLU(inplace=True), batch_norm(4))
    other_axis = nn.Sequential(nn.Linear(6, 2), batch_norm(2))
    for model in (across, other_axis):
        assert analyze_model(model, EXAMPLE, fold_batchnorm=True).rows[0].batch_norm is None


def test_a_requested_output_size_is_followed():
    layer = seeded(nn.ConvTranspose2d(2, 2, 3, stride=2, padding=1))
    [row] = analyze_model(layer, {"input": EXAMPLE, "output_size": (12, 11)})
    layer.output_padding = (1, 0)
    assert row.spectral_norm == pytest.approx(true_norm(layer, (6, 6)))


@pytest.mark.parametrize("inplace", [False, True])
def test_every_use_of_every_weight_is_capped(inplace):
    model = Network()
    before, weight = copy.deepcopy(model), model.down.weight
    capped = project_model(model, EXAMPLE, 2.0, inplace=inplace)
    assert all(row.upper <= 2 for row in analyze_model(capped, EXAMPLE))
    assert 1.9 < true_norm(capped.unused, (20, 20)) <= 2
    assert capped.up.weight is capped.down.weight
    assert (capped.down.weight is weight) == inplace
    assert_same_state(model, capped if inplace else before)


def test_caps_by_name_leave_the_other_layers():
    model = Network()
    capped = project_model(model, EXAMPLE, {"head": 0.5})
    assert torch.linalg.matrix_norm(capped.head.weight, 2).item() == pytest.approx(0.5, rel=1e-3)
    assert torch.equal(capped.shared.weight, model.shared.weight)
    with pytest.raises(ValueError, match=r"\['haed', 'norm'\]"):
        project_model(model, EXAMPLE, {"haed": 1, "norm": 1})


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda layer: layer.weight.data.fill_(torch.nan), "'head' contains NaN"),
        (parametrizations.weight_norm, "'head' is parametrized"),
        (nn.utils.spectral_norm, "'head' is parametrized"),
        (lambda layer: prune.identity(layer, "weight"), "'head' is parametrized"),
    ],
)
@pytest.mark.parametrize("inplace", [False, True])
def test_a_layer_that_cannot_be_capped_stops_everything(spoil, message, inplace):
    model = Network()
    spoil(model.head)
    with pytest.raises(ValueError, match=message):
        project_model(model, EXAMPLE, inplace=inplace)
    assert torch.equal(model.shared.weight, Network().shared.weight)


def test_an_interrupted_projection_changes_nothing(monkeypatch):
    apply = Cap.apply

    def interrupt_at_the_head(cap, filters, *arguments):
        if filters.shape[2] == 18:
            raise KeyboardInterrupt
        return apply(cap, filters, *arguments)

    monkeypatch.setattr(Cap, "apply", interrupt_at_the_head)
    model = Network()
    before = copy.deepcopy(model)
    with pytest.raises(KeyboardInterrupt):
        project_model(model, EXAMPLE, inplace=True)
    assert_same_state(model, before)


def test_weight_matrices_that_stay_uncapped_are_named():
    model = Network()
    model.unused, model.table = Doubled(2, 2, 3), nn.Embedding(3, 3)
    with pytest.warns(UserWarning, match=r"'unused' \(it replaces the forward.*'table'") as caught:
        project_model(model, EXAMPLE)
    assert "'norm'" not in str(caught[0].message)


def test_training_is_capped_at_the_start_and_every_few_steps_until_removed():
    layer = seeded(nn.Conv2d(2, 2, 3, padding=1))
    optimizer = torch.optim.SGD(layer.parameters(), lr=1)

    def is_capped_after_a_step():
        optimizer.zero_grad()
        (-layer(EXAMPLE).square().mean()).backward()
        optimizer.step()
        return true_norm(layer, (6, 6)) <= 1

    handle = cap_during_training(layer, optimizer, EXAMPLE, every=2)
    assert true_norm(layer, (6, 6)) <= 1
    assert [is_capped_after_a_step() for _ in range(5)] == [False, True, False, True, False]
    handle.project()
    assert true_norm(layer, (6, 6)) <= 1
    handle.remove()
    assert not any(is_capped_after_a_step() for _ in range(2))


def test_the_figure_names_a_folded_batch_norm():
    model = nn.Sequential(nn.Conv2d(2, 2, 1), batch_norm(2))
    report = analyze_model(model, EXAMPLE, fold_batchnorm=True)
    assert report[0].batch_norm == "1"
    assert ModelNormsDisplay.from_report(report).ax_.get_yticklabels()[0].get_text() == "0 + 1"


def test_names_stay_text_in_the_table_and_the_figure():
    model = nn.Sequential()
    model.add_module("$\\broken$", nn.Conv2d(2, 2, 1))
    model.add_module("two\nlines", nn.Conv2d(2, 2, 1))
    report = analyze_model(model, EXAMPLE)
    assert len(str(report).splitlines()) == 3
    display = ModelNormsDisplay.from_report(report)
    display.figure_.canvas.draw()
    assert display.ax_.get_yticklabels()[0].get_text() == "$\\broken$"
