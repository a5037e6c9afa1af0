"""Photos of 3:2, upright and lying, made square by stretching, by cropping and by padding."""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from common import load_folders, print_header, print_row
from PIL import Image, ImageOps

from sklearn_convkernel import ConvKernelClassifier
from sklearn_convkernel.datasets import load_images

SIDE = 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tiny", help="a folder with Tiny ImageNet's train and val")
    data = load_folders(parser.parse_args().tiny, 64).rows(slice(None, None, 5))
    squares, random = np.concatenate(data[::2]), np.random.default_rng(0)
    photos = [
        Image.fromarray(at[11:53] if random.random() < 0.5 else at[:, 11:53]) for at in squares
    ]
    with TemporaryDirectory() as folder:
        for number, photo in enumerate(photos):
            photo.save(Path(folder, f"{number:05}.png"))
        ways = {
            name: load_images(folder, SIDE, crop=name == "crop").images
            for name in ("stretch", "crop")
        }
    ways["pad"] = np.stack([ImageOps.pad(photo, (SIDE, SIDE), color="grey") for photo in photos])
    print_header("", "held out", "test")
    for name, images in ways.items():
        training, test = np.split(images, [len(data.y_train)])
        model = ConvKernelClassifier(effort=0.5, random_state=0).fit(training, data.y_train)
        print_row(name, f"{model.held_out_score_:.1%}", f"{model.score(test, data.y_test):.1%}")


if __name__ == "__main__":
    main()
