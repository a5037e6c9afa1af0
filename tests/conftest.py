import copy
import gc
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from sklearn.datasets import load_digits

from sklearn_convkernel._runtime import memory
from sklearn_convkernel.boosted import _workspace
from sklearn_convkernel.design._plan import FreeMemory, plan_fit


def pytest_collection_finish():
    # Otherwise each full collection of garbage walks through all that has been imported.
    gc.freeze()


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


@pytest.fixture(scope="session")
def fitted_on_digits(digits):
    """Call it with a maker of `every_estimator`, for a copy of its fit of the first 120."""
    fit = cache(lambda make: make().fit(digits[0][:120], digits[1][:120]))
    return lambda make: copy.deepcopy(fit(make))


@pytest.fixture
def free_memory(monkeypatch):
    """Call it with a number of bytes to make that all the memory there is."""

    def limit(n_bytes):
        monkeypatch.setattr(memory, "available_bytes", lambda device: n_bytes)

    return limit


@pytest.fixture
def keep(monkeypatch):
    """Call it with what fits have room for: "features", "gram", "nothing" or "all"."""

    def allow(what):
        def plan(job, free):
            roomy, tight = plan_fit(job, free), plan_fit(job, FreeMemory(0))
            if what == "gram" and roomy.gram:
                return replace(roomy, features=None)
            features = roomy.features if what == "features" else None
            tight = replace(tight, features=features, most_primal_rounds=roomy.most_primal_rounds)
            return roomy if what == "all" else tight

        monkeypatch.setattr(_workspace, "plan_fit", plan)

    return allow
