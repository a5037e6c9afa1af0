"""Checks the CUDA paths against float64 or the CPU, and times each beside its baselines.

It needs no download, prints each row as it ends, and exits with an error if a check fails.
`--device cpu --shrink 1000` tries the script itself where there is no GPU.
"""

import argparse
import copy
import traceback
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torchvision
from common import Data, load_cifar, print_header, print_row, timed, warm
from sklearn.base import clone
from torch.nn.functional import avg_pool2d, conv2d

from sklearn_convkernel import (
    BoostedExpmKernelClassifier,
    BoostedExpmKernelRegressor,
    ConvKernelClassifier,
    ConvSpectrumAnalyzer,
    MyrtleKernel,
    MyrtleRandomFeatures,
    SpectralNormProjector,
    ZCATransformer,
    analyze_model,
    spectral_norm,
)

RANDOM = np.random.default_rng(0)


class Row(NamedTuple):
    """Our error against float64 and its limit; and the seconds of ours and of each peer."""

    job: str
    error: float
    limit: float
    seconds: float
    peers: dict[str, float]


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def spread(length: int, count: int) -> slice:
    """About `count` indices from end to end, so that a check reaches more than the first tile."""
    return slice(None, None, -max(1, length // count))


def grouped_conv2d(images: torch.Tensor, banks: list[torch.Tensor], layout: tuple) -> torch.Tensor:
    """The thesis's way. It is spared the offsets, the windows and the normalisation."""
    remaining = iter(banks)
    for step in layout:
        if step == "pool":
            images = avg_pool2d(images, 2)
        else:
            bank = next(remaining)
            stride, groups = 1 + (step == "blur"), images.shape[1] // bank.shape[1]
            images = conv2d(images, bank, None, stride, 1, groups=groups)
            images = images if step == "blur" else images.relu()
    return images.mean(dim=(2, 3))


def conv2d_seconds(features: Any, images: np.ndarray, device: str) -> Iterator[tuple[str, float]]:
    """Each variant on 128 images and 128 networks, scaled to the whole job."""
    stacks, depths = [], count()
    for step in features.layout_:
        if step == "blur":
            stacks.append(np.ones((*stacks[-1].shape[:2], 1, 4, 4), np.float32) / 16)
        elif step != "pool":
            stacks.append(features.get_filters(next(depths))[:128])
    scale = len(images) * features.n_networks_ / (len(images[:128]) * len(stacks[0]))
    variants = [
        ("conv2d", torch.float32, torch.contiguous_format, grouped_conv2d),
        ("half", torch.float16, torch.contiguous_format, grouped_conv2d),
        ("half, channels last", torch.float16, torch.channels_last, grouped_conv2d),
    ]
    if features.adapted_ and device != "cpu":
        compiled = torch.compile(grouped_conv2d, dynamic=False)
        variants.append(("half, compiled", torch.float16, torch.contiguous_format, compiled))
    for name, dtype, order, network in variants:
        tile, *banks = (
            torch.tensor(values).flatten(0, -4).to(device, dtype, memory_format=order)
            for values in (images[:128], *stacks)
        )
        run = partial(network, tile, banks, features.layout_)
        yield name, scale * warm(lambda run=run: [run() for _ in range(5)][-1].cpu())[1] / 5


def features_rows(name: str, n_images: int, options: Any) -> Iterator[Row]:
    device, shrink = options.device, options.shrink
    images = RANDOM.standard_normal((max(4, n_images // shrink), 3, 32, 32), np.float32)
    settings = {"n_components": 16384 // shrink, "bias": 0.3 * (name == "auto"), "random_state": 0}
    fused = MyrtleRandomFeatures(name, device=device, **settings).fit(images)
    twin = copy.copy(fused).set_params(backend="torch")
    # Summed where they are made, as in a fit. The images' upload is timed.
    ours, theirs = (
        warm(lambda m=m: float(sum(b.sum() for b in m.iter_blocks(images, device))))[1]
        for m in (fused, twin)
    )
    some, label = spread(len(images), 16), "default" if name == "auto" else name
    actual = fused.transform(images)[some], twin.transform(images[some])
    expected = twin.set_params(precision="float64").transform(images[some])
    yield Row(
        f"{fused.n_components:,} {label} features of {len(images):,} images",
        np.max([relative_error(values, expected) for values in actual]),
        1e-4,
        ours,
        {"torch": theirs, **dict(conv2d_seconds(fused, images, device))},
    )


def made_up_images(n_images: int) -> tuple[np.ndarray, np.ndarray]:
    """Ten textures at random shifts, under noise."""
    labels, textures = np.arange(n_images) % 10, np.random.default_rng(1).random((10, 64, 64, 3))
    crops = np.lib.stride_tricks.sliding_window_view(np.uint8(40 * textures), (32, 32), (1, 2))
    images = np.moveaxis(crops[labels, *RANDOM.integers(32, size=(2, n_images))], 1, 3)
    return images + RANDOM.integers(200, size=images.shape, dtype=np.uint8), labels


def one_step_rows(n_images: int, effort: float, options: Any) -> Iterator[Row]:
    """Fit, and probabilities for 2,000 images. The CPU then predicts with the same model."""
    n_train, n_test = (max(20, n // options.shrink) for n in (n_images, 2000))
    data = load_cifar(options.cifar, n_test).first(n_train) if options.cifar else None
    is_real = data is not None and len(data.x_train) == n_train
    data = data if is_real else Data(*made_up_images(n_train), *made_up_images(n_test))
    model = ConvKernelClassifier(
        nuisances=None, effort=effort / options.shrink**0.5, device=options.device
    )
    # The kernels are compiled once for each image size, which is not part of a fit.
    model.set_params(random_state=0).fit(*data.first(1000)[:2])
    probabilities, seconds = timed(lambda: model.fit(*data[:2]).predict_proba(data.x_test))
    accuracy = np.mean(probabilities.argmax(axis=1) == data.y_test)
    on_cpu = model.set_params(device="cpu").predict_proba(data.x_test[:16])
    job = (
        f"One step at effort {effort:g}, {n_train:,} {'CIFAR-10' if is_real else 'made-up'} images"
    )
    job += f", {accuracy:.1%} right after {model.estimator_.n_iter_} rounds"
    yield Row(job, relative_error(probabilities[:16], on_cpu), 1e-3, seconds, {})


def spectral_norm_rows(options: Any) -> Iterator[Row]:
    """Ten training steps. The error is how far the certified norms then exceed their cap."""
    width, device = max(2, 128 // options.shrink), options.device
    batch = torch.randn(max(2, 32 // options.shrink), width, 16, 16, device=device)
    ours = torch.nn.Sequential(*(torch.nn.Conv2d(width, width, 3, padding=1) for _ in range(4)))
    theirs = copy.deepcopy(ours.to(device))
    spectral_norm(ours, batch[:1])
    for layer in theirs:
        torch.nn.utils.parametrizations.spectral_norm(layer)

    def train(model: torch.nn.Module) -> float:
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(10):
            optimizer.zero_grad()
            (loss := (model(batch) - batch).square().mean()).backward()
            optimizer.step()
        return loss.item()

    seconds = [warm(train, model)[1] for model in (ours, theirs)]
    norms = [row.lower for row in analyze_model(ours.eval(), batch[:1], device=device)]
    yield Row(
        "Ten steps under spectral_norm",
        max(0, max(norms) - 1),
        1e-5,
        seconds[0],
        {"torch's": seconds[1]},
    )


def many_frequencies_rows(options: Any) -> Iterator[Row]:
    """Tens of thousands of small eigenproblems, whose workspace would fill a card at once."""
    side, channels = max(8, 256 // options.shrink), max(2, 32 // options.shrink)
    layers = {
        f"Spectrum of 3 channels at {side}x{side}": (torch.nn.Conv2d(3, 3, 3, padding=1), side),
        f"Spectrum of {channels} depthwise channels": (
            torch.nn.Conv2d(channels, channels, 3, padding=1, groups=channels),
            max(8, side // 4),
        ),
    }
    for job, (layer, size) in layers.items():

        def analyze(where: str, dtype: type, layer: Any = layer, size: int = size) -> np.ndarray:
            analyzer = ConvSpectrumAnalyzer(size, method="circulant", device=where)
            return analyzer.fit_transform(copy.deepcopy(layer).to(getattr(torch, dtype.__name__)))

        yield beside_the_cpu(job, 1e-5, analyze, options.device)


def kernel_rows(activation: str, options: Any) -> Iterator[Row]:
    x, y = RANDOM.standard_normal((2, max(2, 700 // options.shrink), 3, 32, 32), np.float32)
    fused = MyrtleKernel(activation=activation, bias=0, device=options.device)
    twin = clone(fused).set_params(backend="torch")
    fused(x[:8], y[:8])
    gram, seconds = timed(fused, x, y)
    few, twin_seconds = warm(twin, x[:48], y[:48])
    some = spread(len(x), 8)
    actual = np.stack([gram[some, some], twin(x[some], y[some])])
    expected = twin.set_params(precision="float64")(x[some], y[some])
    yield Row(
        f"Exact {activation} myrtle10, {gram.size / seconds:,.0f} pairs a second",
        np.abs(actual / expected - 1).max(),
        1e-5,
        seconds,
        {"torch": twin_seconds * gram.size / few.size},
    )


def beside_the_cpu(job: str, limit: float, run: Callable[[str, type], Any], device: str) -> Row:
    """For a path that is plain torch, the twin is the same code on the CPU."""
    actual, seconds = warm(run, device, np.float32)
    error = relative_error(np.asarray(actual), np.asarray(run("cpu", np.float64)))
    return Row(job, error, limit, seconds, {"CPU": timed(run, "cpu", np.float32)[1]})


def plain_torch_rows(options: Any) -> Iterator[Row]:
    device, shrink = options.device, options.shrink
    rows = RANDOM.standard_normal((max(100, 6000 // shrink), 3072 // min(shrink, 8)))
    targets = rows[:, :10] + RANDOM.standard_normal((len(rows), 10))
    bank = RANDOM.standard_normal((max(4, 256 // shrink),) * 2 + (3, 3))
    resnet = torchvision.models.resnet50(weights=None)
    network, example = resnet, torch.zeros(1, 3, 224, 224)
    if shrink > 1:
        network, example = resnet.layer1[0], torch.zeros(1, 64, 8, 8)

    def whiten(where: str, dtype: type) -> np.ndarray:
        return ZCATransformer(device=where).fit_transform(rows.astype(dtype))

    def boost(where: str, dtype: type) -> np.ndarray:
        settings = {"flow_time": 1e-3, "max_iter": 3, "early_stopping": False, "random_state": 0}
        model = BoostedExpmKernelRegressor(device=where, **settings)
        return model.fit(rows.astype(dtype), targets).predict(rows.astype(dtype))

    def analyze(where: str, dtype: type) -> np.ndarray:
        analyzer = ConvSpectrumAnalyzer(14, method="circulant", device=where)
        return analyzer.fit_transform(bank.astype(dtype))

    def cap(where: str, dtype: type) -> np.ndarray:
        projector = SpectralNormProjector(4 * len(bank) ** 0.5, input_size=14, device=where)
        return projector.fit_transform(bank.astype(dtype))

    def certify(where: str, dtype: type) -> list[tuple[float, float]]:
        return [(row.lower, row.upper) for row in analyze_model(network, example, device=where)]

    yield beside_the_cpu(f"ZCA of {len(rows):,} rows", 1e-4, whiten, device)
    yield beside_the_cpu(f"Three rounds on {len(rows):,} rows", 1e-3, boost, device)
    yield beside_the_cpu(f"Spectrum of {len(bank)} channels", 1e-5, analyze, device)
    yield beside_the_cpu(f"Capping {len(bank)} channels", 1e-2, cap, device)
    yield beside_the_cpu(f"Certified norms of a {type(network).__name__}", 1e-4, certify, device)


def despite_errors(name: str, rows: Iterator[Row]) -> Iterator[Row]:
    """A path that raises has failed, and must not hide how the others do."""
    try:
        yield from rows
    except Exception as error:
        traceback.print_exc()
        yield Row(f"{name}: {type(error).__name__}", np.nan, 0, np.nan, {})


def check_paths(options: Any) -> bool:
    print_header("job", "error", "ours, s", "times as fast as")
    passed = True
    # A fused kernel that gave way to its twin must not pass for itself.
    warnings.filterwarnings("error", "The fused CUDA kernel")
    for rows, *arguments in (
        (features_rows, "auto", 10_000),
        (one_step_rows, 10_000, 1),
        (kernel_rows, "gaussian"),
        (one_step_rows, 50_000, 2),
        (spectral_norm_rows,),
        (many_frequencies_rows,),
        (kernel_rows, "relu"),
        (features_rows, "myrtle10", 1024),
        (plain_torch_rows,),
    ):
        for job, error, limit, seconds, peers in despite_errors(
            rows.__name__, rows(*arguments, options)
        ):
            ratios = "; ".join(f"{name} {spent / seconds:.1f}" for name, spent in peers.items())
            print_row(
                job,
                f"{error:.0e}" + ("" if error <= limit else " FAILED"),
                f"{seconds:.3f}",
                ratios,
            )
            passed &= error <= limit
    return passed


def measure_accuracy(cifar: Data, device: str, shrink: int) -> None:
    """The published models, with whitening fitted on all the training images."""
    cifar = cifar.first(len(cifar.x_train) // shrink)
    zca, zca_seconds = timed(ZCATransformer(0.3, normalize=True, device=device).fit, cifar.x_train)
    fused = {"bias": 0, "backend": "fused"}
    features = MyrtleRandomFeatures(
        "myrtle10", n_components=800_000 // shrink, standardize=False, **fused
    )
    balanced = np.concatenate([np.flatnonzero(cifar.y_train == c)[:128] for c in range(10)])

    def fit_and_score(model: Any, data: Data) -> float:
        model.fit(zca.transform(data.x_train), data.y_train)
        return model.score(zca.transform(data.x_test), data.y_test)

    print_header("model", "training images", "accuracy, %", "minutes")
    for name, settings, data in (
        (
            "Exact Gaussian myrtle10",
            {"kernel": MyrtleKernel(final_activation=True, **fused)},
            cifar.rows(balanced),
        ),
        (f"{features.n_components:,} myrtle10 features", {"features": features}, cifar),
        ("The same with flips", {"features": clone(features).set_params(invariance="flip")}, cifar),
    ):
        model = BoostedExpmKernelClassifier(device=device, random_state=0, **settings)
        accuracy, seconds = timed(fit_and_score, model, data)
        print_row(
            name, len(data.x_train), f"{100 * accuracy:.1f}", f"{(zca_seconds + seconds) / 60:.1f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar", type=Path, help="CIFAR-10, as for the other benchmarks")
    parser.add_argument("--published", action="store_true", help="run the papers' models on it")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--shrink", type=int, default=1, help="divide the sizes by this")
    options = parser.parse_args()
    if options.device != "cpu":
        print(torch.cuda.get_device_name(options.device))
    if options.published:
        cifar = load_cifar(options.cifar, n_test=10_000 // options.shrink)
        measure_accuracy(cifar, options.device, options.shrink)
    elif not check_paths(options):
        raise SystemExit("A path raised an error, or disagrees with float64.")


if __name__ == "__main__":
    main()
