import copy
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from sklearn_convkernel import constrain_lipschitz, lipschitz_bound, remove_spectral_norm
from sklearn_convkernel.lipschitz import _output_scale, _sizes
from sklearn_convkernel.nn import MaxMin, margin_loss
from tests.lipschitz.references import Function, RandomGraph, largest_slope, max_min, normal

IMAGES = normal(8, 2, 8, 8).float()
EXAMPLE = IMAGES[:1]


class Residual(nn.Sequential):
    def forward(self, x):
        return x - super().forward(x)


class Skips(nn.Module):
    """A concatenation, a sum, batch norms before and after layers, and learned slopes."""

    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.PReLU())
        self.low = nn.Sequential(
            *(nn.MaxPool2d(2), Residual(nn.BatchNorm2d(4), MaxMin(), nn.Conv2d(4, 4, 1))),
            nn.ConvTranspose2d(4, 4, 2, stride=2),
        )
        self.scale, self.last = nn.Parameter(torch.ones(4, 1, 1)), nn.Conv2d(8, 2, 1)

    def forward(self, x):
        return self.last(torch.cat([fine := self.first(x), self.scale * self.low(fine)], dim=1))


def residual():
    return Residual(nn.Conv2d(2, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 2, 3, padding=1))


@pytest.fixture(autouse=True)
def _seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def stretch(model, n_steps=15, rate=0.02):
    """Train for the steepest slope."""
    optimizer = torch.optim.Adam(model.train().parameters(), rate)
    for _ in range(n_steps):
        optimizer.zero_grad()
        (-model(IMAGES).diff(dim=0).norm()).backward()
        optimizer.step()
    return model


@pytest.mark.parametrize("make", [Skips, residual])
def test_the_bound_holds_in_both_modes_at_any_size_and_after_removal(make):
    model = stretch(constrain_lipschitz(make(), EXAMPLE, bound=0.5))
    trained, evaluated = model(IMAGES), model.eval()(IMAGES)
    assert (trained - evaluated).norm() < 0.03 * trained.norm()
    assert 0.45 < lipschitz_bound(model, EXAMPLE) <= 0.5
    assert lipschitz_bound(model, torch.zeros(1, 2, 40, 24)) <= 0.5
    assert torch.equal(copy.deepcopy(model)(IMAGES), evaluated)
    twin = constrain_lipschitz(make(), EXAMPLE, bound=0.5).eval()
    twin.load_state_dict(model.state_dict())
    assert torch.equal(twin(IMAGES), evaluated)

    torch.testing.assert_close(remove_spectral_norm(twin)(IMAGES), evaluated)
    assert 0.15 < largest_slope(twin, (2, 8, 8), 4) <= lipschitz_bound(twin, EXAMPLE) <= 0.5
    assert twin.state_dict().keys() - make().state_dict().keys() == (
        {"lipschitz_scale"} if make is residual else set()
    )


def test_a_trained_model_keeps_its_function_as_far_as_the_bound_allows():
    model = stretch(Skips()).eval()
    expected, own = model(IMAGES), lipschitz_bound(model, EXAMPLE)
    for share in (1.001, 0.1):
        bounded = constrain_lipschitz(copy.deepcopy(model), EXAMPLE, share * own)
        torch.testing.assert_close(bounded(IMAGES), min(1, share) * expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("seed", range(10))
def test_any_graph_that_has_a_bound_can_be_held_to_one(seed):
    model, example = RandomGraph(seed), torch.zeros(1, *RandomGraph.shape).double()
    constrain_lipschitz(model, example, 0.01)(example + 1)
    assert 0.009 < lipschitz_bound(model, example) <= 0.01
    assert largest_slope(remove_spectral_norm(model), RandomGraph.shape, 2) <= 0.01


def test_a_residual_denoiser_learns_from_torchs_own_weights():
    model = constrain_lipschitz(residual(), EXAMPLE)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(60):
        clean = F.interpolate(torch.rand(16, 2, 2, 2), 8, mode="bilinear")
        optimizer.zero_grad()
        (loss := F.mse_loss(model(clean + 0.2 * torch.randn_like(clean)), clean)).backward()
        optimizer.step()
    assert loss < 0.4 * 0.2**2


def test_the_bound_follows_the_batch_and_the_labels_that_it_depends_on():
    summing = constrain_lipschitz(Function(lambda x: 2 * x.sum(dim=0)), EXAMPLE).eval()
    assert 0.99 < lipschitz_bound(summing, IMAGES) <= 1
    gated = Function(lambda x, label: x * torch.tensor([2.0, 7.0])[label])
    constrain_lipschitz(gated, (EXAMPLE, torch.tensor(0))).eval()
    assert 0.99 < lipschitz_bound(gated, (EXAMPLE, torch.tensor(1))) <= 1


@dataclass
class Wrapped:
    scores: torch.Tensor


@pytest.mark.parametrize(
    ("last", "message"), [(torch.exp, "exp in module '1'"), (Wrapped, "inside a Wrapped")]
)
def test_what_cannot_be_bounded_is_refused_before_anything_is_changed(last, message):
    model = nn.Sequential(residual(), Function(last))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises((ValueError, TypeError), match=message):
        constrain_lipschitz(model, EXAMPLE)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    with pytest.raises(ValueError, match="constrained already"):
        constrain_lipschitz(constrain_lipschitz(residual(), EXAMPLE), EXAMPLE)


def test_max_min_has_the_values_the_gradients_and_the_bound_of_its_formula():
    x = normal(3, 4, 2).requires_grad_()
    assert torch.equal(MaxMin()(x), max_min(x))
    assert torch.autograd.gradcheck(MaxMin(), x)
    assert torch.autograd.gradgradcheck(MaxMin(), x)
    assert lipschitz_bound(MaxMin(), EXAMPLE) == 1
    with pytest.raises(ValueError, match="even number"):
        MaxMin()(x[:, :3])


def test_the_margin_loss_tends_to_the_shortfall_from_the_certifying_gap():
    scores, labels = torch.tensor([[1.0, 0.5, -3], [0, 9, 0]]), torch.tensor([0, 1])
    loss = margin_loss(scores, labels, radius=1, temperature=0.01)
    assert loss.item() == pytest.approx((2**0.5 - 0.5) / 2)


def test_removal_finds_the_constraint_inside_a_wrapper_that_was_moved():
    model = nn.Sequential(stretch(constrain_lipschitz(residual(), EXAMPLE, 0.5))).double()
    assert 0.45 < lipschitz_bound(remove_spectral_norm(model), EXAMPLE.double()) <= 0.5


def test_removal_certifies_the_latest_size_even_if_it_ran_before():
    model = constrain_lipschitz(Function(lambda x: x.sum(dim=(2, 3))), EXAMPLE).eval()
    for side in (20, 10, 20):
        model(example := torch.zeros(1, 2, side, side))
    assert 0.99 < lipschitz_bound(remove_spectral_norm(model), example) <= 1


def test_weights_that_were_trained_or_written_down_are_kept():
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 1, 3))
    remove_spectral_norm(stretch(constrain_lipschitz(model, EXAMPLE)))
    model.append(nn.Conv2d(1, 1, 3, bias=False))
    nn.init.constant_(model[-1].weight, 1 / 9)
    expected = model.eval()(IMAGES)
    torch.testing.assert_close(constrain_lipschitz(model, EXAMPLE, 100)(IMAGES), expected)


def test_options_of_other_names_have_certificates_of_their_own():
    class Affine(nn.Module):
        def forward(self, x, gain=1.0, shift=0.0):
            return gain * x + shift

    model = constrain_lipschitz(Affine(), EXAMPLE).eval()
    model(IMAGES, shift=5.0)
    assert model(IMAGES, gain=5.0).norm() <= IMAGES.norm()


def test_a_call_from_another_thread_waits_for_the_certificate(monkeypatch):
    model, others = constrain_lipschitz(Function(lambda x: 3 * x), EXAMPLE).eval(), []

    def bound_beside_a_call(*arguments):
        others.append(pool.submit(model, IMAGES))
        wait(others, timeout=0.2)
        return lipschitz_bound(*arguments)

    monkeypatch.setattr(_output_scale, "lipschitz_bound", bound_beside_a_call)
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(model(IMAGES), others[0].result())


def test_only_the_latest_sizes_are_remembered(monkeypatch):
    monkeypatch.setattr(_sizes, "_MOST_SIZES", 3)
    model = constrain_lipschitz(nn.Conv2d(2, 2, 3), EXAMPLE).eval()
    for side in (4, 5, 6, 7, 4):
        assert lipschitz_bound(model, torch.zeros(1, 2, side, side)) <= 1
    assert len(model.parametrizations.weight[0].sizes.constraints) == 3


def test_a_new_model_takes_the_state_of_one_whose_batch_norms_were_trained():
    model = constrain_lipschitz(stretch(Skips()), EXAMPLE, 0.01)
    (twin := constrain_lipschitz(Skips(), EXAMPLE, 0.01)).load_state_dict(model.state_dict())
    torch.testing.assert_close(twin.eval()(IMAGES), model.eval()(IMAGES), rtol=1e-5, atol=0)
