"""
From multispectral TIFFs to a model
===================================

Write 16-bit tiles whose 13 bands have unlike ranges, some with an edge of missing data. Load the
folder and fit, without scaling or imputing anything. The model scores as one does that is given
the same tiles whole and standardised.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import matplotlib.pyplot as plt
import numpy as np
import tifffile
from scipy.ndimage import gaussian_filter

from sklearn_convkernel import ConvKernelClassifier
from sklearn_convkernel.datasets import load_image_folder

# The classes differ in the grain of their texture, which only the bands of small range show.
GRAIN = {"crops": (0.9, 1.5), "forest": (0.9, 0.9), "marsh": (1.5, 1.5), "vines": (1.5, 0.9)}
RANGES = np.geomspace(4, 4000, 13)
NODATA, GDAL_NODATA_TAG = 0, 42113
random = np.random.default_rng(0)


def draw_tile(grain: tuple[float, float]) -> np.ndarray:
    ground = gaussian_filter(random.standard_normal((24, 24)), grain)
    haze = gaussian_filter(random.standard_normal((24, 24)), random.uniform(0.7, 2, 2))
    scene = np.stack([ground / ground.std()] * 7 + [haze / haze.std()] * 6, axis=-1)
    return np.rint(RANGES * (8 + scene + 0.5 * random.standard_normal(scene.shape))).astype("u2")


labels = np.repeat(list(GRAIN), 120)
tiles = np.stack([draw_tile(GRAIN[label]) for label in labels])

with TemporaryDirectory() as folder:
    for number, (tile, label) in enumerate(zip(tiles.copy(), labels, strict=True)):
        if random.random() < 0.3:
            tile[:, : random.integers(1, 5)] = NODATA
        Path(folder, label).mkdir(exist_ok=True)
        tifffile.imwrite(
            Path(folder, label, f"{number:03}.tif"),
            tile,
            photometric="minisblack",
            planarconfig="contig",
            compression="zlib",
            extratags=[(GDAL_NODATA_TAG, "s", 0, str(NODATA))],
        )
    data = load_image_folder(folder, 24)

# %%
# Every band is there, and the missing pixels are NaN.
print(data.images.shape, f"{np.isnan(data.images).mean():.1%} missing")

standardised = (tiles - tiles.mean(axis=(0, 1, 2))) / tiles.std(axis=(0, 1, 2))
scores = {}
for name, images in (("From the files", data.images), ("Clean and standardised", standardised)):
    model = ConvKernelClassifier(random_state=0)
    scores[name] = model.fit(images[::2], labels[::2]).score(images[1::2], labels[1::2])
    print(f"{name}: {scores[name]:.1%}")

# %%
figure, axes = plt.subplots(2, 4, figsize=(7, 3.9), layout="constrained")
for column, name in zip(axes.T, GRAIN, strict=True):
    image = next(image for image in data.images[labels == name] if np.isnan(image).any())
    for axis, band in zip(column, (0, 12), strict=True):
        axis.imshow(image[..., band])
        axis.set(title=f"{name}, band {band + 1}", xticks=[], yticks=[])
figure.savefig("satellite_tiles.png")
