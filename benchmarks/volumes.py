"""Volumes: VesselMNIST3D beside a small 3-D CNN, objects that move in depth, and memory."""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event, Thread

import numpy as np
import psutil
import torch
from common import Data, fit_and_call, load_npz, print_header, print_row, timed
from scipy.ndimage import gaussian_filter
from sklearn.metrics import roc_auc_score
from torch import nn

from sklearn_convkernel import ConvKernelClassifier


def cnn_scores(data: Data, seconds: float, seed: int) -> np.ndarray:
    """Four strided layers with batch norms, mirrored at random, under one cycle of AdamW."""
    torch.manual_seed(seed)
    layers = []
    for c_in, c_out, stride in ((1, 16, 2), (16, 32, 2), (32, 64, 2), (64, 64, 1)):
        layers += nn.Conv3d(c_in, c_out, 3, stride, 1, bias=False), nn.BatchNorm3d(c_out), nn.ReLU()
    network = nn.Sequential(*layers, nn.AdaptiveMaxPool3d(1), nn.Flatten(), nn.Linear(64, 2))
    network.to(memory_format=torch.channels_last_3d)
    x, new = (torch.tensor(at).movedim(4, 1) / 255 for at in (data.x_train, data.x_test))
    y, optimizer = torch.tensor(data.y_train).long(), torch.optim.AdamW(network.parameters())
    start = time.perf_counter()
    while (share := (time.perf_counter() - start) / seconds) < 1:
        optimizer.param_groups[0]["lr"] = 0.004 * min(share / 0.15, (1 - share) / 0.85)
        rows = torch.randint(len(x), (32,))
        batch = x[rows].flip([axis for axis in (2, 3, 4) if torch.rand(()) < 0.5])
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(batch), y[rows]).backward()
        optimizer.step()
    with torch.no_grad():
        return network.eval()(new).diff()[:, 0].numpy()


def compare(data: Data, seed: int) -> list[float]:
    model = ConvKernelClassifier(random_state=seed)
    ours, seconds = timed(fit_and_call, model, data, "decision_function")
    scores = ours, cnn_scores(data, 2 * seconds, seed)
    return [seconds, *(roc_auc_score(data.y_test, each) for each in scores)]


def stacks(kinds: np.ndarray, depths: np.ndarray, shape: tuple[int, ...], out: np.ndarray) -> None:
    """A ball or a rod, blurred and in noise of a fifth of its brightness."""
    random, grid = np.random.default_rng([*depths[:9], *kinds[:9]]), np.ogrid[*map(slice, shape)]
    for volume, kind, depth in zip(out, kinds, depths, strict=True):
        centre = depth, *random.uniform(0.25, 0.75, 2) * shape[1:]
        z, y, x = ((axis - at) * 32 / shape[2] for axis, at in zip(grid, centre, strict=True))
        inside = z**2 + y**2 + (x / 2.5**kind) ** 2 < (8, 4)[kind]
        volume[:] = gaussian_filter(inside * np.float32(50), 0.7) + 100
        volume += 10 * random.standard_normal(shape, np.float32)


def accuracy_in_depth(is_label: bool, seed: int) -> float:
    random, volumes = np.random.default_rng(seed), np.empty((300, 16, 32, 32), np.float32)
    kinds, deep = (
        random.integers(2, size=300),
        random.integers(2, size=300) if is_label else np.arange(300) >= 100,
    )
    stacks(kinds, 4 + 6 * deep + random.integers(2, size=300), volumes.shape[1:], volumes)
    labels, model = (
        deep if is_label else kinds,
        ConvKernelClassifier(spatial_dims=3, random_state=seed),
    )
    return model.fit(volumes[:100], labels[:100]).score(volumes[100:], labels[100:])


def fit_from_a_memory_map(side: int) -> tuple[float, float, float]:
    """The seconds, the most GB beyond those before and those of files, and the held-out score."""
    random, process, is_done, sizes = np.random.default_rng(0), psutil.Process(), Event(), []

    def watch() -> None:
        while not is_done.wait(0.01):
            sizes.append((memory := process.memory_info()).rss - memory.shared)

    with TemporaryDirectory() as folder:
        volumes = np.lib.format.open_memmap(
            Path(folder, "x.npy"), "w+", "f4", (200, side, side, side)
        )
        kinds = np.arange(200) % 2
        stacks(kinds, random.integers(side // 4, 3 * side // 4, 200), volumes.shape[1:], volumes)
        Thread(target=watch).start()
        model, seconds = timed(
            ConvKernelClassifier(spatial_dims=3, random_state=0).fit, volumes, kinds
        )
        is_done.set()
    return seconds, (max(sizes) - sizes[0]) / 1e9, model.held_out_score_


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vessels", help="an .npz of volumes (n, d, h, w, 1) in two classes")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    data, seeds = load_npz(options.vessels), range(options.seeds)
    ConvKernelClassifier(effort=0.1).fit(*data.rows(slice(None, None, 25))[:2])
    print_header("seconds", "AUC", "the CNN's")
    print_row(*np.mean([compare(data, seed) for seed in seeds], axis=0).round(3))
    for is_label in (False, True):
        what = "Depth is the label" if is_label else "Six slices deeper than in training"
        print(f"{what}: {[accuracy_in_depth(is_label, seed) for seed in seeds]}")
    print_header("side of 200 volumes", "seconds", "GB", "held-out accuracy")
    for side in (64, 128):
        print_row(side, *np.round(fit_from_a_memory_map(side), 2))


if __name__ == "__main__":
    main()
