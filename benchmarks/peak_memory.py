"""The peak memory of fit and predict with `features=`, at 40,000 and at 400,000 features.

Each runs in a process of its own, which holds only the images that it uses.
"""

import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor

import psutil
from common import Data, cifar_parser, load_cifar, print_header, print_row
from sklearn.pipeline import make_pipeline

from sklearn_convkernel import BoostedExpmKernelClassifier, MyrtleRandomFeatures, ZCATransformer

SECONDS_BETWEEN_SAMPLES = 0.005


def measure(data: Data, n_features: int) -> tuple[float, int, int]:
    """The accuracy, and the resident bytes before the fit and at their peak."""
    MyrtleRandomFeatures(n_components=8).fit_transform(data.x_train[:1])
    process, finished = psutil.Process(), threading.Event()
    resident = [process.memory_info().rss]

    def watch() -> None:
        while not finished.wait(SECONDS_BETWEEN_SAMPLES):
            resident.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    features = MyrtleRandomFeatures(n_components=n_features)
    classifier = BoostedExpmKernelClassifier(features=features, device="cpu", random_state=0)
    model = make_pipeline(ZCATransformer(), classifier).fit(data.x_train, data.y_train)
    accuracy = model.score(data.x_test, data.y_test)
    finished.set()
    return accuracy, resident[0], max(resident)


def main() -> None:
    parser = cifar_parser(__doc__)
    parser.add_argument("--images", type=int, default=1280)
    options = parser.parse_args()
    data = load_cifar(options.data).first(options.images)

    print_header("features", "their matrix, MB", "peak, MB", "over the start, MB", "accuracy, %")
    for n_features in (40_000, 400_000):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            accuracy, start, peak = pool.submit(measure, data, n_features).result()
        sizes = 4 * options.images * n_features, peak, peak - start
        print_row(f"{n_features:,}", *(f"{n / 1e6:,.0f}" for n in sizes), f"{100 * accuracy:.1f}")


if __name__ == "__main__":
    main()
