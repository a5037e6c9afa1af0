"""Store a model of each kind as users would: `python -m tests.saved.write <new folder's name>`.

Add a folder when what is stored changes. Never write to an old one: it stands for users' files.
"""

import pickle
import sys
from pathlib import Path

import numpy as np
import torch
from sklearn.base import is_regressor

from sklearn_convkernel import (
    BoostedExpmKernelClassifier,
    BoostedExpmKernelRegressor,
    ConvKernelClassifier,
    ConvKernelRegressor,
    ConvSpectrumAnalyzer,
    MyrtleKernel,
    MyrtleRandomFeatures,
    PretrainedFeatures,
    SpectralNormProjector,
    VolumeFeatures,
    ZCATransformer,
    analyze_model,
)
from tests.models import outputs, tiny_network

ROUNDS = {"batch_size": 8, "max_iter": 3, "random_state": 0}


def cases():
    """The name of a file, an estimator, and its training data."""
    random = np.random.RandomState(0)
    images = random.randint(256, size=(24, 5, 4, 3), dtype=np.uint8)
    brightness = images.mean(axis=(1, 2, 3))
    labels = np.array(["dark", "grey", "light"])[brightness.argsort().argsort() // 8]
    filters = random.standard_normal((3, 2, 2, 3, 3))
    features = MyrtleRandomFeatures(n_components=60, invariance="flip", random_state=0)
    capped = MyrtleRandomFeatures(
        (2, "pool", 4),
        n_components=8,
        standardize=False,
        filter_transformer=SpectralNormProjector(input_size=4),
        random_state=0,
    )
    nested = {"preprocess": ZCATransformer(), "features": features, **ROUNDS}
    exact = BoostedExpmKernelRegressor(kernel=MyrtleKernel("myrtle5"), flow_time=100)
    return [
        ("zca", ZCATransformer(), images, None),
        ("zca-normalized", ZCATransformer(n_components=5, normalize=True), images, None),
        ("features", features, images, None),
        ("features-capped", capped, images, None),
        (
            "features-strided",
            MyrtleRandomFeatures((2, "stride", 4), n_components=8, random_state=0),
            images,
            None,
        ),
        ("kernel", MyrtleKernel(activation="relu", invariance="flip"), images, None),
        ("classifier-primal", BoostedExpmKernelClassifier(**nested), images, labels),
        ("classifier-dual", BoostedExpmKernelClassifier(kernel="rbf", **nested), images, labels),
        ("regressor-primal", BoostedExpmKernelRegressor(**ROUNDS), images, brightness),
        ("regressor-exact", exact, images, brightness - brightness.mean()),
        ("one-step-classifier", ConvKernelClassifier(effort=0.01, random_state=0), images, labels),
        (
            "one-step-regressor",
            ConvKernelRegressor(effort=0.01, random_state=0),
            images,
            images.mean(axis=(1, 2)),
        ),
        (
            "one-step-rbf",
            ConvKernelClassifier(effort=0.01, kernel="rbf", random_state=0),
            images,
            labels,
        ),
        ("multi-label", BoostedExpmKernelClassifier(**nested), images, images[:, 0, 0] > 127),
        ("pretrained", PretrainedFeatures(tiny_network()), images, None),
        (
            "one-step-pretrained",
            ConvKernelClassifier(effort=0.01, pretrained=tiny_network(), random_state=0),
            images,
            labels,
        ),
        ("volumes", VolumeFeatures(features, n_slabs=2, random_state=0), images, None),
        (
            "one-step-volumes",
            ConvKernelClassifier(effort=0.01, spatial_dims=3, random_state=0),
            images,
            labels,
        ),
        ("analyzer", ConvSpectrumAnalyzer((4, 4), stride=2), filters, None),
        ("projector", SpectralNormProjector(2.0, input_size=(4, 4)), filters, None),
    ]


def fit_with_checkpoint(folder):
    # The files are found by a hash of these, so they must be the same to the bit everywhere.
    rows = np.random.RandomState(0).randint(256, size=(24, 3)) / 256
    model = BoostedExpmKernelRegressor(kernel="rbf", checkpoint_dir=folder, device="cpu", **ROUNDS)
    return model.fit(rows, rows[:, 0]).predict(rows)


def uncertainty(model, X):
    """Probabilities or error bars, if the model has either."""
    if is_regressor(model):
        return model.predict(X, return_std=True)[1]
    return model.predict_proba(X) if hasattr(model, "predict_proba") else None


def write(folder):
    folder.mkdir()
    for name, model, X, y in cases():
        saved = {"model": model.fit(X, y), "X": X, "y": y, "expected": outputs(model, X)}
        saved["uncertainty"] = uncertainty(model, X)
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(saved))
    report = analyze_model(torch.nn.Conv2d(2, 3, 3), torch.zeros(1, 2, 6, 6))
    (folder / "report.pkl").write_bytes(pickle.dumps((report, repr(report))))
    np.save(folder / "checkpoint.npy", fit_with_checkpoint(folder / "checkpoint"))


if __name__ == "__main__":
    write(Path(__file__).parent / sys.argv[1])
