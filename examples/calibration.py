"""
Calibrated probabilities
========================

The classifier's outputs are least-squares scores. ``CalibratedClassifierCV`` learns from held-out
images how often each score is right. The digits get noise, so that there is doubt to measure.
From scikit-learn 1.8 on, try ``method="temperature"`` too.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.calibration import CalibratedClassifierCV, CalibrationDisplay
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from sklearn_convkernel import BoostedExpmKernelClassifier, MyrtleRandomFeatures

digits = load_digits()
images = digits.images + np.random.default_rng(0).normal(scale=6, size=digits.images.shape)
train_images, test_images, train_labels, test_labels = train_test_split(
    images, digits.target, test_size=0.5, stratify=digits.target, random_state=0
)
classifier = BoostedExpmKernelClassifier(
    features=MyrtleRandomFeatures(n_components=2048), random_state=0
)
figure, axes = plt.subplots(figsize=(5.5, 4.5), layout="constrained")
for method in ("sigmoid", "isotonic"):
    model = CalibratedClassifierCV(classifier, method=method, ensemble=False)
    probabilities = model.fit(train_images, train_labels).predict_proba(test_images)
    is_right = model.classes_[probabilities.argmax(axis=1)] == test_labels
    confidence = probabilities.max(axis=1)
    print(f"{method}: accuracy {is_right.mean():.1%}, mean confidence {confidence.mean():.1%}")
    CalibrationDisplay.from_predictions(
        is_right, confidence, n_bins=6, strategy="quantile", name=method, ax=axes
    )
axes.set(xlabel="Probability given to the predicted class", ylabel="Share that was right")
figure.savefig("calibration.png")
print("Saved calibration.png")
