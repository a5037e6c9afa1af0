"""
A search over the whole pipeline
================================

Every step is an ordinary estimator, so one grid reaches the whitening, the features and the solver.
Mirror images are the wrong invariance for digits, and the search finds that out.
"""

import matplotlib.pyplot as plt
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import Pipeline

from sklearn_convkernel import BoostedExpmKernelClassifier, MyrtleRandomFeatures, ZCATransformer

digits = load_digits()
train_images, test_images, train_labels, test_labels = train_test_split(
    digits.images, digits.target, train_size=300, stratify=digits.target, random_state=0
)
model = Pipeline(
    [
        ("whiten", ZCATransformer()),
        ("features", MyrtleRandomFeatures(n_components=2048, random_state=0)),
        ("classify", BoostedExpmKernelClassifier(random_state=0)),
    ]
)
grid = {
    "whiten__regularization": [0.01, 1],
    "features__invariance": [None, "flip"],
    "classify__kernel": ["linear", "rbf"],
}
search = GridSearchCV(model, grid, cv=3).fit(train_images, train_labels)
print("Best:", search.best_params_)
print(f"Its accuracy on the test digits: {search.score(test_images, test_labels):.1%}")

results = search.cv_results_
order = results["mean_test_score"].argsort()
names = [
    ", ".join(f"{name.partition('__')[2]}={value}" for name, value in results["params"][i].items())
    for i in order
]
figure, axes = plt.subplots(figsize=(8, 3.6), layout="constrained")
means, spreads = (100 * results[key][order] for key in ("mean_test_score", "std_test_score"))
axes.errorbar(means, names, xerr=spreads, fmt="o", capsize=3)
axes.set(xlabel="Accuracy over three folds, %")
figure.savefig("grid_search.png")
print("Saved grid_search.png")
