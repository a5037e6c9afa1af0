"""
Flow time and boosting rounds
=============================

Both regularise: too little flow underfits, and too much learns the noise. By default the estimator
chooses them on held-out training samples. A fifth of the training labels here are random.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from sklearn_convkernel import BoostedExpmKernelClassifier, MyrtleRandomFeatures

digits = load_digits()
train_images, test_images, train_labels, test_labels = train_test_split(
    digits.images, digits.target, train_size=600, stratify=digits.target, random_state=0
)
train_labels[::5] = np.random.default_rng(0).integers(10, size=120)
features = MyrtleRandomFeatures(n_components=2048, random_state=0)
train, test = features.fit_transform(train_images), features.transform(test_images)


def fit(**settings: object) -> BoostedExpmKernelClassifier:
    return BoostedExpmKernelClassifier(random_state=0, **settings).fit(train, train_labels)


figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), sharey=True, layout="constrained")
times = np.logspace(-1.5, 4, 12)
left.semilogx(times, [100 * fit(flow_time=time).score(test, test_labels) for time in times], ".-")
automatic = fit()
accuracy = automatic.score(test, test_labels)
print(f"The automatic flow time is {automatic.flow_time_:.2g}, and scores {accuracy:.1%}")
left.plot(automatic.flow_time_, 100 * accuracy, "k*", markersize=12, label='flow_time="auto"')
left.set(xlabel="Flow time", ylabel="Test accuracy, %", title="One batch")
left.legend()

for time in (0.1, 1, 10):
    model = fit(flow_time=time, batch_size=150, max_iter=40, early_stopping=False)
    accuracies = [100 * np.mean(labels == test_labels) for labels in model.staged_predict(test)]
    right.plot(range(1, 41), accuracies, label=f"flow_time={time}")
automatic = fit(batch_size=150)
accuracy = automatic.score(test, test_labels)
right.plot(automatic.n_iter_, 100 * accuracy, "k*", markersize=12, label="both automatic")
right.set(xlabel="Round", title="Batches of 150")
right.legend()
figure.savefig("flow_time.png")
print("Saved flow_time.png")
