import numpy as np
import pytest
from sklearn.datasets import load_digits

from sklearn_convkernel._common import memory


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def digits():
    """300 digits as uint8 colour images of shape (8, 8, 3), and their labels."""
    data = load_digits()
    images = (data.images[:300, :, :, None] * [15, 9, 4]).astype(np.uint8)
    images.flags.writeable = False
    return images, data.target[:300]


@pytest.fixture
def free_memory(monkeypatch):
    """Call it with a number of bytes to make that all the memory there is."""

    def limit(n_bytes):
        monkeypatch.setattr(memory, "available_bytes", lambda device: n_bytes)

    return limit
