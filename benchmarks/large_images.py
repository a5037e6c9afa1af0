"""3,000 images of 224x224x3, from a folder into a memory map, through the one-step estimator."""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from common import peak_memory, print_header, print_row, timed

from sklearn_convkernel import ConvKernelClassifier
from sklearn_convkernel.datasets import load_image_folder

SIDE = 224
N_IMAGES = 3000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="train/ and val/, each with a folder per class")
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        few = Path(scratch, "few")
        files = sorted((options.data / "train").glob("*/*"))
        for index in np.linspace(0, len(files) - 1, N_IMAGES).astype(int):
            link = few / files[index].parent.name / files[index].name
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(files[index].resolve())
        train = load_image_folder(few, SIDE, memmap_path=Path(scratch, "train.npy"))
        test = load_image_folder(options.data / "val", SIDE, target_names=train.target_names)
        model = ConvKernelClassifier(nuisances=None, random_state=0)
        accuracy, seconds = timed(
            lambda: model.fit(train.images, train.target).score(test.images, test.target)
        )
    print_header("images", "features", "accuracy, %", "minutes", "peak, GB")
    sizes = len(train.images), model.estimator_.features_.n_features_out_
    print_row(*sizes, f"{100 * accuracy:.1f}", f"{seconds / 60:.1f}", f"{peak_memory() / 1e9:.2f}")


if __name__ == "__main__":
    main()
