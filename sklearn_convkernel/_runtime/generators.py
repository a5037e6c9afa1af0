"""Seeding the global generators for a user's random function, and putting them back after it."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock

import numpy as np
import torch

# Threads share the generators.
_GENERATORS = Lock()


@contextmanager
def borrowed_generators() -> Iterator[None]:
    with _GENERATORS:
        states = torch.get_rng_state(), np.random.get_state(), random.getstate()  # noqa: NPY002
        try:
            yield
        finally:
            torch.set_rng_state(states[0])
            np.random.set_state(states[1])  # noqa: NPY002
            random.setstate(states[2])


def seed_generators(*keys: int) -> None:
    # With one seed for all three, their Mersenne twisters would give the same numbers.
    for_torch, for_numpy, for_python = np.random.SeedSequence(keys).generate_state(3).tolist()
    torch.default_generator.manual_seed(for_torch)
    np.random.seed(for_numpy)  # noqa: NPY002
    random.seed(for_python)
