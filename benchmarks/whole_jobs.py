"""Fit and predict with the defaults, beside another checkout. Then the ways to predict.

Each checkout has a process of its own, and the two take their jobs in turn.
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnxruntime
import torch
from common import (
    Data,
    cifar_parser,
    fit_and_call,
    load_cifar,
    load_sets,
    one_step,
    print_header,
    print_row,
    score,
    timed,
    warm,
)

SIZES = [(100, 32), (100, 224), (1000, 224)]
LOW_EFFORT = 0.3


def run(data: Data, seed: int, effort: float = 1) -> tuple[float, float]:
    model = one_step(data, random_state=seed, effort=effort)
    outputs, seconds = timed(fit_and_call, model, data)
    return score(outputs, data), seconds


def enlarged(data: Data, n_images: int, side: int) -> Data:
    def resize(images: np.ndarray) -> np.ndarray:
        planes = torch.from_numpy(images).permute(0, 3, 1, 2)
        planes = torch.nn.functional.interpolate(planes, side, mode="bilinear")
        return planes.permute(0, 2, 3, 1).contiguous().numpy()

    x, y = data.first(n_images)[:2]
    return Data(resize(x), y, resize(data.x_test[:300]), data.y_test[:300])


def start(checkout: Path, data: Data) -> ProcessPoolExecutor:
    """Kernels are compiled once per installation, which is not part of a fit."""
    sys.path.insert(0, str(checkout))
    worker = ProcessPoolExecutor(1, get_context("spawn"))
    worker.submit(run, enlarged(data, 100, 32), 0, 0.1).result()
    del sys.path[0]
    return worker


def compare_predictions(data: Data) -> None:
    model, images = one_step(data, random_state=0).fit(*data[:2]), data.x_test[:256]
    share = warm(model.predict, images)[1] / len(images)
    alone = np.median([timed(model.predict, image[None])[1] for image in images[:50]])
    with TemporaryDirectory() as folder:
        model.to_onnx(path := Path(folder, "model.onnx"))
        session = onnxruntime.InferenceSession(path)
    exported = warm(session.run, None, {"samples": images[:32].astype(np.float32)})[1] / 32
    print(f"A 64x64 image in a batch: {1e3 * share:.1f} ms. Alone: {alone / share:.1f} times that.")
    print(f"In ONNX Runtime, 32 at a time: {exported / share:.1f} times.")


def main() -> None:
    parser = cifar_parser(__doc__)
    parser.add_argument("sets", nargs="*", help="further .npz files of uint8 images (n, h, w, c)")
    parser.add_argument("--peer", type=Path, required=True, help="a checkout of this project")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    cifar = load_cifar(options.data)
    ours, peer = (start(at, cifar) for at in (Path(__file__).parents[1], options.peer))
    entrants = (ours, 1), (ours, LOW_EFFORT), (peer, 1)

    def compare(name: str, data: Data, n_seeds: int) -> np.ndarray:
        runs = [
            [at.submit(run, data, seed, effort).result() for at, effort in entrants]
            for seed in range(n_seeds)
        ]
        scores, seconds = np.mean(runs, axis=0)[:, 0], np.median(runs, axis=0)[:, 1]
        ratios = seconds[:2] / seconds[2]
        print_row(name, *scores.round(1), *seconds.round(1), *ratios.round(2))
        return ratios

    names = "default", f"effort={LOW_EFFORT}", "peer"
    print_header(
        "data", *names, *(f"{at}, s" for at in names), *(f"{at}, ratio" for at in names[:2])
    )
    sets = {f"CIFAR-10, {n:,}": cifar.first(n) for n in (500, 1280)} | load_sets(options.sets)
    ratios = [compare(name, data, options.seeds) for name, data in sets.items()]
    print_row("geometric mean", *[""] * 6, *np.exp(np.log(ratios).mean(axis=0)).round(2))
    compare("CIFAR-10, 10,000", cifar.first(10_000), 1)
    for n_images, side in SIZES:
        compare(f"{n_images:,} of {side}x{side}", enlarged(cifar, n_images, side), 1)
    compare_predictions(enlarged(cifar, 200, 64))


if __name__ == "__main__":
    main()
