import numpy as np
import pytest
import torch

from sklearn_convkernel.myrtle._layout import trace_layers
from sklearn_convkernel.myrtle.features import _cpu_networks, _torch_networks
from sklearn_convkernel.myrtle.features._windows import Windows

pytestmark = pytest.mark.xdist_group("gradients")
STEPS = [(1,), (2,), (5,), (1, "pool"), (3, "pool"), (1, "blur"), (4, "blur"), (2, "stride")]
WINDOWS = [("mean",), ("max",), ("mean", "quadrants", "max")]


@pytest.mark.parametrize(("n_images", "n_networks"), [(1, 70), (3, 129), (21, 6), (16, 1)])
@pytest.mark.parametrize("seed", range(10))
def test_fused_outputs_and_gradients_are_those_of_autograd(seed, n_images, n_networks):
    rng = np.random.default_rng(seed)
    layout = sum((STEPS[at] for at in rng.integers(len(STEPS), size=1 + seed % 4)), ())
    shape = rng.integers(1, 7), rng.integers(1, 14), rng.integers(1, 14)
    layers = trace_layers(layout, *map(int, shape))
    windows = Windows.of(WINDOWS[seed % 3], *layers[-1].output_sides)

    def draw(*sides):
        return torch.tensor(rng.standard_normal(sides))

    images = draw(n_images, *shape).requires_grad_()
    filters = [draw(n_networks, at.out_channels, at.in_channels, 3, 3) for at in layers]
    offsets = [draw(n_networks, at.out_channels) for at in layers] if seed % 2 else None
    outputs = _torch_networks.run_in_one_piece(images, filters, offsets, layers, windows)
    [expected] = torch.autograd.grad(outputs, images, gradients := draw(*outputs.shape))

    weights = ([stack.float() for stack in part] if part else None for part in (filters, offsets))
    arguments = images.detach().float(), *weights, layers, windows
    for backend in (_cpu_networks, _torch_networks):
        assert (backend.run_networks(*arguments) - outputs).norm() <= 1e-5 * outputs.norm()
        actual = backend.run_backward(*arguments, gradients.float())
        # A single network may be dead, with a gradient of zero.
        assert (actual - expected).norm() <= 1e-4 * expected.norm()


def test_pixels_that_tie_for_the_maximum_share_its_gradient():
    layers, images = trace_layers((2,), 1, 6, 6), torch.ones(16, 1, 6, 6)
    arguments = images, [torch.ones(1, 2, 1, 3, 3)], None, layers, Windows.of(("max",), 6, 6)
    fused, plain = (
        backend.run_backward(*arguments, torch.ones(16, 1, 1, 2))
        for backend in (_cpu_networks, _torch_networks)
    )
    torch.testing.assert_close(fused, plain)
