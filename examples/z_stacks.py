"""
A folder of z-stacks
====================

Run ``python z_stacks.py stacks``, where ``stacks`` has a folder of TIFF stacks, NIfTI files or
DICOM series for each class. Without an argument, it makes stacks of unlike depths that hold a few
cells, and in half of them a fibre.
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import tifffile
from scipy.ndimage import gaussian_filter

from sklearn_convkernel import ConvKernelClassifier
from sklearn_convkernel.datasets import load_image_folder
from sklearn_convkernel.plot import HeatMapDisplay


def write_stand_ins(folder: Path) -> Path:
    random = np.random.default_rng(0)
    for number in range(80):
        name, stack = ("cells", "fibre")[number % 2], np.zeros((random.integers(10, 16), 48, 48))
        stack[tuple(random.integers(stack.shape, size=(12, 3)).T)] = 6000
        stack = gaussian_filter(stack, (1, 2, 2))
        if name == "fibre":
            ends = random.uniform(4, 44, (2, 2)) * 0.3 + [[2, 2], [30, 30]]
            y, x = np.linspace(*ends, 80).astype(int).T
            stack[random.integers(2, len(stack) - 2), y, x] += 120
        (folder / name).mkdir(exist_ok=True)
        counts = random.poisson(50 + stack).astype(np.uint16)
        tifffile.imwrite(
            folder / name / f"{number}.tif", counts, imagej=True, metadata={"axes": "ZYX"}
        )
    return folder


parser = argparse.ArgumentParser(description="Classify the volumes of a folder per class.")
parser.add_argument("folder", nargs="?")
with TemporaryDirectory() as scratch:
    folder = parser.parse_args().folder or write_stand_ins(Path(scratch))
    data = load_image_folder(folder, size=(12, 48, 48))

model = ConvKernelClassifier(random_state=0).fit(data.images, data.target_names[data.target])
print(f"Held-out accuracy {model.held_out_score_:.1%}. Depth matters: {model.keep_depth_}")
HeatMapDisplay.from_estimator(model, data.images[-4:]).figure_.savefig("z_stacks.png")
print("Saved z_stacks.png")
