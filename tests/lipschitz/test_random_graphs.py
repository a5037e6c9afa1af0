import pytest
import torch

from sklearn_convkernel import lipschitz_bound
from sklearn_convkernel.lipschitz import _blocks
from sklearn_convkernel.operators import _certificate
from tests.lipschitz.references import RandomGraph, largest_slope, linear_norm

EXAMPLE = torch.zeros(1, *RandomGraph.shape, dtype=torch.float64)
# The error of a Jacobian by differences.
SLACK = 1e-5


def treat_as_large(monkeypatch):
    monkeypatch.setattr(_blocks, "_MOST_VALUES", 0)
    monkeypatch.setattr(_certificate, "_MOST_ENTRIES", 0)


@pytest.mark.parametrize("seed", range(40))
def test_no_search_finds_a_slope_above_the_bound(seed, monkeypatch):
    model = RandomGraph(seed)
    found = largest_slope(model, model.shape, n_points=6) * (1 - SLACK)
    assert found <= lipschitz_bound(model, EXAMPLE)
    treat_as_large(monkeypatch)
    assert found <= lipschitz_bound(model, EXAMPLE)


@pytest.mark.parametrize("seed", [*range(23), 552, 561])
def test_a_linear_block_gets_the_norm_of_its_matrix(seed, monkeypatch):
    model = RandomGraph(seed, linear=True)
    norm = linear_norm(model, model.shape) * (1 - 1e-12)
    assert norm <= lipschitz_bound(model, EXAMPLE) <= norm * (1 + 1e-6)
    treat_as_large(monkeypatch)
    certificate = lipschitz_bound(model, EXAMPLE)
    probable = lipschitz_bound(model, EXAMPLE, failure_probability=1e-3, random_state=seed)
    assert norm <= probable <= min(certificate, 1.01 * norm)
