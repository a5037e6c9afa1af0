"""
A camera that drifts
====================

The model is trained on sharp, clean digits, and tested on ones that have drifted in focus or light.
By default it is penalised for responding to such changes. With ``nuisances=None`` it is not.
"""

import matplotlib.pyplot as plt
import numpy as np
from scipy.ndimage import gaussian_filter
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from sklearn_convkernel import ConvKernelClassifier

digits = load_digits()
images, new, labels, new_labels = train_test_split(
    digits.images, digits.target, train_size=400, stratify=digits.target, random_state=0
)
drifts = {
    "as in training": new,
    "out of focus": gaussian_filter(new, (0, 0.8, 0.8)),
    "half the light": 0.5 * new,
    "another gamma": 16 * (new / 16) ** 0.6,
}

figure, axes = plt.subplots(figsize=(6.4, 4), layout="constrained")
for place, nuisances in enumerate((None, "auto")):
    model = ConvKernelClassifier(effort=0.3, nuisances=nuisances, random_state=0)
    model.fit(images, labels)
    errors = [100 * (1 - model.score(drifted, new_labels)) for drifted in drifts.values()]
    print(f"Penalised: {model.nuisances_}. Errors in per cent: {np.round(errors, 1)}")
    bars = axes.bar(np.arange(4) + 0.4 * place, errors, 0.4, label=f"nuisances={nuisances!r}")
    axes.bar_label(bars, fmt="%.1f")
axes.set_xticks(np.arange(4) + 0.2, drifts)
axes.set(ylabel="Wrong labels, %")
axes.legend()
figure.savefig("drift.png")
print("Saved drift.png")
