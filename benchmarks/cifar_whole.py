"""All of CIFAR-10 through the public interface: accuracy, time and the process's peak memory.

The defaults are the choices of `cifar_choices.py`, with as many features as an hour allows.
"""

from cifar_choices import RBF_GAMMA
from common import cifar_parser, load_cifar, peak_memory, print_header, print_row, timed

from sklearn_convkernel import BoostedExpmKernelClassifier, MyrtleRandomFeatures, ZCATransformer


def main() -> None:
    parser = cifar_parser(__doc__)
    parser.add_argument("--architecture", default="myrtle7")
    parser.add_argument("--features", type=int, default=73_728)
    options = parser.parse_args()
    data = load_cifar(options.data, n_test=10_000)
    model = BoostedExpmKernelClassifier(
        preprocess=ZCATransformer(),
        features=MyrtleRandomFeatures(
            options.architecture, n_components=options.features, invariance="flip"
        ),
        kernel="rbf",
        gamma=RBF_GAMMA,
        random_state=0,
        verbose=True,
    )
    _, fitting = timed(model.fit, data.x_train, data.y_train)
    accuracy, predicting = timed(model.score, data.x_test, data.y_test)
    print_header("accuracy, %", "rounds", "fit, minutes", "predict, minutes", "peak, GB")
    minutes = (f"{seconds / 60:.1f}" for seconds in (fitting, predicting))
    print_row(f"{100 * accuracy:.2f}", model.n_iter_, *minutes, f"{peak_memory() / 1e9:.1f}")


if __name__ == "__main__":
    main()
