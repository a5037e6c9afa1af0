"""What the benchmarks share: data, timing and tables."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sklearn.metrics import r2_score

from sklearn_convkernel import ConvKernelClassifier, ConvKernelRegressor
from sklearn_convkernel.datasets import load_image_folder

N_TEST = 2000
# For figures on the solver alone: steps that stay the same when the defaults get better.
WHOLE_IMAGE_ZCA = {"method": "global", "scale_channels": False}


class Data(NamedTuple):
    x_train: np.ndarray
    y_train: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray

    def rows(self, training: slice | np.ndarray) -> "Data":
        return self._replace(x_train=self.x_train[training], y_train=self.y_train[training])

    def first(self, n_train: int) -> "Data":
        return self.rows(slice(n_train))


def cifar_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "data",
        type=Path,
        help="a folder for torchvision's CIFAR-10, or an .npz of x_train, y_train, x_test, y_test",
    )
    return parser


def load_cifar(path: Path, n_test: int = N_TEST) -> Data:
    """All the training images and the first test images, as uint8 (n, 32, 32, 3)."""
    if path.suffix == ".npz":
        data = load_npz(path)
    else:
        from torchvision.datasets import CIFAR10

        train, test = (CIFAR10(path, train=is_train, download=True) for is_train in (True, False))
        data = Data(train.data, np.array(train.targets), test.data, np.array(test.targets))
    return data._replace(x_test=data.x_test[:n_test], y_test=data.y_test[:n_test])


def load_npz(path: Path | str) -> Data:
    with np.load(path) as arrays:
        return Data(*(arrays[name] for name in Data._fields))


def load_sets(paths: list[str]) -> dict[str, Data]:
    return {Path(path).stem: load_npz(path) for path in paths}


def small_sets(description: str | None, **flags: str) -> tuple[dict[str, Data], argparse.Namespace]:
    """The sets on the command line, after two parts of CIFAR-10, and the other options."""
    parser = cifar_parser(description)
    parser.add_argument("sets", nargs="*", help="further .npz files of uint8 images (n, h, w, c)")
    parser.add_argument("--seeds", type=int, default=3)
    for name, meaning in flags.items():
        parser.add_argument(f"--{name.replace('_', '-')}", action="store_true", help=meaning)
    options = parser.parse_args()
    cifar = load_cifar(options.data)
    # Kernels are compiled once per installation, which is not part of a fit.
    ConvKernelClassifier(effort=0.1).fit(*cifar.first(100)[:2])
    parts = {f"CIFAR-10, {n:,}": cifar.first(n) for n in (500, 1280)}
    return parts | load_sets(options.sets), options


def is_regression(data: Data) -> bool:
    return data.y_train.dtype.kind == "f"


def score(outputs: np.ndarray, data: Data) -> float:
    """Accuracy or R^2 in per cent, of predictions or of a score for each class."""
    if is_regression(data):
        return 100 * r2_score(data.y_test, outputs)
    return 100 * np.mean((outputs.argmax(axis=1) if outputs.ndim > 1 else outputs) == data.y_test)


def fit_and_call(model: Any, data: Data, method: str = "predict") -> np.ndarray:
    return getattr(model.fit(data.x_train, data.y_train), method)(data.x_test)


def one_step(data: Data, **settings: Any) -> Any:
    return (ConvKernelRegressor if is_regression(data) else ConvKernelClassifier)(**settings)


def load_folders(path: Path | str, size: int) -> Data:
    """From `train` and `val`, which each have a folder per class."""
    train = load_image_folder(Path(path, "train"), size)
    test = load_image_folder(Path(path, "val"), size, target_names=train.target_names)
    return Data(train.images, train.target, test.images, test.target)


def peak_memory() -> int:
    """The most bytes that this process has had resident, on Linux. Mapped files count."""
    # Unlike getrusage, this does not inherit the peak of the parent process.
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def timed(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    result = function(*arguments)
    return result, time.perf_counter() - start


def warm(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    """Times the second run. On a GPU, `function` must end in a copy to the host, which waits."""
    function(*arguments)
    return timed(function, *arguments)


def print_header(*names: str) -> None:
    print_row(*names)
    print("|---" * len(names) + "|")


def print_row(*cells: Any) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
