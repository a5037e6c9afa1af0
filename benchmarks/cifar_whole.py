"""All of CIFAR-10 through the one-step estimator: accuracy, time and the process's peak memory."""

from common import cifar_parser, load_cifar, peak_memory, print_header, print_row, timed
from fast_cnn import cnn_outputs

from sklearn_convkernel import ConvKernelClassifier


def main() -> None:
    parser = cifar_parser(__doc__)
    parser.add_argument("--effort", type=float, default=1.0)
    parser.add_argument("--cnn", type=float, metavar="SECONDS", help="train the fast CNN instead")
    options = parser.parse_args()
    data = load_cifar(options.data, n_test=10_000)
    if options.cnn:
        outputs = cnn_outputs(*data[:3], 2, options.cnn, seed=0)
        print(f"The CNN: {100 * (outputs.argmax(axis=1) == data.y_test).mean():.2f}%")
        return
    model = ConvKernelClassifier(effort=options.effort, random_state=0)
    _, fitting = timed(model.fit, data.x_train, data.y_train)
    accuracy, predicting = timed(model.score, data.x_test, data.y_test)
    print(model.invariance_, model.windows_, model.whiten_, model.kernel_)
    print_header("features", "accuracy, %", "rounds", "fit, s", "predict, s", "peak, GB")
    print_row(
        model.estimator_.features_.n_features_out_,
        f"{100 * accuracy:.2f}",
        model.estimator_.n_iter_,
        f"{fitting:.0f}",
        f"{predicting:.0f}",
        f"{peak_memory() / 1e9:.1f}",
    )


if __name__ == "__main__":
    main()
