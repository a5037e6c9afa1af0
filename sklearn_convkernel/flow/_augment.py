"""Drawing a user's random changes of the training images."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from threading import Lock
from typing import Any

import numpy as np
import torch

from .._common.device import float_dtype
from .._common.images import Crops, channels_first
from .._common.inputs import from_containers

# Transforms draw from the global generators, which threads share.
_GENERATORS = Lock()


@dataclass(frozen=True)
class Augmenter:
    """`may_crop` says that the features take images of any size, as `Crops`."""

    function: Callable[[torch.Tensor], Any]
    seed: int
    image_shape: Sequence[int] | None
    data_format: str
    may_crop: bool

    def __call__(self, samples: np.ndarray, rows: np.ndarray, round_index: int) -> np.ndarray:
        """`samples`, which are the training `rows`, as one round sees them in any batch."""
        samples = samples.astype(float_dtype(samples), order="C")
        images = channels_first(samples, self.image_shape, self.data_format)
        result = None if self.may_crop else images
        with _borrowed_generators():
            for index, row in enumerate(rows):
                _seed_generators(self.seed, round_index, int(row))
                changed = self._apply(images[index])
                if result is None:
                    result = np.empty((len(images), *changed.shape), images.dtype)
                if changed.shape != result.shape[1:]:
                    raise ValueError(
                        f"augment must return images of one shape; got {result.shape[1:]} and "
                        f"{changed.shape}. Crop to a fixed size. Only MyrtleRandomFeatures, as "
                        "features=, takes another size than that of X."
                    )
                result[index] = changed
        return np.asarray(result).view(Crops) if self.may_crop else samples

    def _apply(self, image: np.ndarray) -> np.ndarray:
        changed = np.asarray(from_containers(self.function(torch.from_numpy(image).contiguous())))
        if changed.ndim != 3 or len(changed) != len(image) or not changed.size:
            raise ValueError(
                f"augment takes and returns one tensor (channels, height, width). Given shape "
                f"{image.shape}, it returned shape {changed.shape}."
            )
        if not np.isfinite(changed).all():
            raise ValueError("augment returned NaN or infinity. Whitened pixels can be negative.")
        return changed


@contextmanager
def _borrowed_generators() -> Iterator[None]:
    with _GENERATORS:
        states = torch.get_rng_state(), np.random.get_state(), random.getstate()  # noqa: NPY002
        try:
            yield
        finally:
            torch.set_rng_state(states[0])
            np.random.set_state(states[1])  # noqa: NPY002
            random.setstate(states[2])


def _seed_generators(*keys: int) -> None:
    # With one seed for all three, their Mersenne twisters would give the same numbers.
    for_torch, for_numpy, for_python = np.random.SeedSequence(keys).generate_state(3).tolist()
    torch.default_generator.manual_seed(for_torch)
    np.random.seed(for_numpy)  # noqa: NPY002
    random.seed(for_python)
