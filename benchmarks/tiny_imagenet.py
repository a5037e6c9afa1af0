"""The one-step estimator on Tiny ImageNet, beside the fast CNN trained for the same time."""

import argparse
from pathlib import Path

from common import load_folders, print_header, print_row, timed
from fast_cnn import N_VIEWS, cnn_outputs
from small_data import fit_and_call, score

from sklearn_convkernel import ConvKernelClassifier


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="train/ and val/, each with a folder per class")
    data = load_folders(parser.parse_args().data, 64)
    # The kernel is compiled once per installation, which is not part of a fit.
    ConvKernelClassifier(effort=0.1).fit(*data.rows(slice(None, None, 100))[:2])

    model = ConvKernelClassifier(nuisances=None, random_state=0)
    ours, seconds = timed(fit_and_call, model, data)
    theirs = cnn_outputs(*data[:3], N_VIEWS[model.invariance_], seconds, seed=0)
    print_header("fit and predict, s", "one step, %", "CNN, %")
    print_row(f"{seconds:.0f}", *(f"{score(outputs, data):.1f}" for outputs in (ours, theirs)))


if __name__ == "__main__":
    main()
