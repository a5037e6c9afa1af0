"""
A map of a large scene
======================

A scene on a memory map is classified tile by tile, so that only one row of tiles is ever in memory.
The scene here is made up: fields, forest and water in four bands, and a cloud that no label shows.
"""

import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import matplotlib.pyplot as plt
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.ndimage import gaussian_filter, zoom

from sklearn_convkernel import ConvKernelClassifier

SIDE, TILE, STRIDE = 768, 24, 12
NAMES = np.array(["field", "forest", "water"])
random = np.random.default_rng(0)


def write_scene(file: Path) -> np.ndarray:
    """Returns the true class of each pixel."""
    truth = zoom(random.random((3, 5, 5)), (1, SIDE / 5, SIDE / 5)).argmax(axis=0)
    noise = random.standard_normal((SIDE, SIDE))
    grains = [gaussian_filter(noise, grain) for grain in ((0.5, 4), (1.2, 1.2), (5, 5))]
    spectra = np.array([[900, 1000, 700, 2400], [700, 900, 600, 2700], [600, 800, 900, 900]])
    scene = spectra[truth] * (1 + 0.5 * np.choose(truth, grains))[..., None]
    distances = np.hypot(*(np.indices(truth.shape) - [[[620]], [[160]]]))
    np.save(file, np.uint16(scene + 2500 * np.exp(-((distances / 60) ** 4))[..., None]))
    return truth


with TemporaryDirectory() as scratch:
    truth = write_scene(file := Path(scratch, "scene.npy"))
    scene = np.load(file, mmap_mode="r")
    # A view (rows, columns, bands, height, width), which reads nothing yet.
    tiles = sliding_window_view(scene, (TILE, TILE), axis=(0, 1))[::STRIDE, ::STRIDE]
    labels = NAMES[truth[TILE // 2 :: STRIDE, TILE // 2 :: STRIDE]]

    # Label 200 tiles of the upper half. Neighbours are alike, so each block is held out as one.
    rows, columns = random.integers([len(tiles) // 2, tiles.shape[1]], size=(200, 2)).T
    model = ConvKernelClassifier(effort=0.3, random_state=0)
    model.fit(tiles[rows, columns], labels[rows, columns], groups=rows // 8 * 100 + columns // 8)
    print(f"Held-out accuracy {model.held_out_score_:.1%}")

    # The novelty map shows the cloud, of which predicting would warn in each row.
    with warnings.catch_warnings(action="ignore"):
        probabilities = np.stack([model.predict_proba(row) for row in tiles])
        novelty = np.stack([model.novelty(row) for row in tiles])
    picture = scene[::2, ::2, :3] / 1600
    del scene, tiles

figure, panels = plt.subplots(1, 3, figsize=(11, 4), layout="constrained")
panels[0].imshow(picture.clip(0, 1))
panels[1].imshow(probabilities)
figure.colorbar(panels[2].imshow(novelty, "magma", vmin=0.9, vmax=1), shrink=0.8)
titles = "Scene", "Field red, forest green, water blue", "Novelty"
for axes, title in zip(panels, titles, strict=True):
    axes.set(title=title, xticks=[], yticks=[])
figure.savefig("scene_map.png")
print("Saved scene_map.png")
