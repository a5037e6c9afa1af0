"""The rate of `transform` on both backends, beside plain grouped conv2d and SGEMM.

Each rate is the best of several runs, taken in turns so that all meet the same machine.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from common import print_header, print_row, timed
from torch.nn.functional import avg_pool2d, conv2d, normalize

from sklearn_convkernel import MyrtleRandomFeatures

N_RUNS = 7
SGEMM_SIDE = 4096
SIDE = 32
# Enough images for the fused kernel to run for about a second. The slower ways get an eighth.
N_IMAGES = {"myrtle5": 2048, "myrtle7": 1024, "myrtle10": 256}
PLAIN_BATCH = 32


def plain_features(images: np.ndarray, layout: tuple, filters: list[torch.Tensor]) -> np.ndarray:
    """The thesis's way: all the networks as one grouped convolution, on batches of images."""
    outputs = []
    for activations in torch.from_numpy(images).split(PLAIN_BATCH):
        stacks = iter(filters)
        for step in layout:
            if step == "pool":
                activations = avg_pool2d(activations, 2)
                continue
            bank = next(stacks).flatten(0, 1)
            groups = activations.shape[1] // bank.shape[1]
            activations = math.sqrt(2) * conv2d(activations, bank, padding=1, groups=groups).relu()
        outputs.append(
            normalize(activations.mean((2, 3)).unflatten(1, (len(filters[0]), -1)), dim=2)
        )
    return torch.cat(outputs).flatten(1).numpy() / math.sqrt(len(filters[0]))


def flops_per_image(layout: tuple, filters: list[torch.Tensor]) -> int:
    flops, side, stacks = 0, SIDE, iter(filters)
    for step in layout:
        if step == "pool":
            side //= 2
        else:
            flops += 2 * side**2 * next(stacks).numel()
    return flops


def best_rates(jobs: list[tuple[Callable[[], object], int]]) -> np.ndarray:
    seconds = np.min([[timed(job)[1] for job, _ in jobs] for _ in range(N_RUNS)], axis=0)
    return np.array([flops for _, flops in jobs]) / seconds / 1e9


def main() -> None:
    matrix = torch.randn(SGEMM_SIDE, SGEMM_SIDE)
    rates = "SGEMM", "fused", "torch", "plain"
    print_header("GFLOP/s", *rates, "fused / SGEMM", "fused / torch", "fused / plain")
    for name, n_images in N_IMAGES.items():
        images = np.random.default_rng(0).standard_normal((n_images, 3, SIDE, SIDE), np.float32)
        few = images[: n_images // 8]
        fused, tuned = (
            MyrtleRandomFeatures(
                name,
                n_components=4096,
                bias=0,
                standardize=False,
                backend=backend,
                device="cpu",
                random_state=0,
            ).fit(images)
            for backend in ("fused", "torch")
        )
        layout = fused.layout_
        n_layers = len(layout) - layout.count("pool")
        filters = [torch.from_numpy(fused.get_filters(layer)) for layer in range(n_layers)]
        expected = plain_features(few, layout, filters)
        assert np.linalg.norm(fused.transform(few) - expected) < 1e-3 * np.linalg.norm(expected)

        flops = flops_per_image(layout, filters)
        sgemm, ours, *others = best_rates(
            [
                (partial(torch.mm, matrix, matrix), 2 * SGEMM_SIDE**3),
                (partial(fused.transform, images), flops * len(images)),
                (partial(tuned.transform, few), flops * len(few)),
                (partial(plain_features, few, layout, filters), flops * len(few)),
            ]
        )
        ratios = [f"{ours / sgemm:.0%}"] + [f"{ours / other:.1f}" for other in others]
        print_row(name, *(f"{rate:.0f}" for rate in (sgemm, ours, *others)), *ratios)


if __name__ == "__main__":
    main()
