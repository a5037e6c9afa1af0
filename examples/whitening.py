"""
Images before and after ZCA
===========================

Whitening evens out the variance of all patterns, so smooth shading fades and edges stand out. The
smaller ``regularization`` is, the further it goes, and the more noise it lifts.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_sample_images
from sklearn.feature_extraction.image import extract_patches_2d

from sklearn_convkernel import ZCATransformer

images = np.concatenate(
    [
        extract_patches_2d(photo[::4, ::4], (20, 20), max_patches=2000, random_state=0)
        for photo in load_sample_images().images
    ]
)
shown = images[::500]

figure, rows = plt.subplots(3, len(shown), figsize=(10, 4.2), layout="constrained")
pictures = {"Original": shown}
for regularization in (1, 0.01):
    whitened = ZCATransformer(regularization).fit(images).transform(shown)
    # Grey is zero, and black and white are three standard deviations from it.
    pictures[f"ZCA, {regularization}"] = np.clip(0.5 + whitened / (6 * whitened.std()), 0, 1)
for panels, (name, row) in zip(rows, pictures.items(), strict=True):
    panels[0].set_ylabel(name)
    for axes, picture in zip(panels, row, strict=True):
        axes.imshow(picture)
        axes.set(xticks=[], yticks=[])
figure.savefig("whitening.png")
print("Saved whitening.png")
