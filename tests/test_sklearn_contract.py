import pickle
import pickletools
import subprocess
import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import BaseEstimator, clone
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import Pipeline
from sklearn.utils import estimator_checks as checks

import sklearn_convkernel
from sklearn_convkernel import (
    BoostedExpmKernelClassifier,
    BoostedExpmKernelRegressor,
    MyrtleRandomFeatures,
    PretrainedFeatures,
    VolumeFeatures,
    ZCATransformer,
)
from tests.models import every_estimator, outputs, small_features

EXPORTS = [getattr(sklearn_convkernel, name) for name in sklearn_convkernel.__all__]
CLASSES = [item for item in EXPORTS if isinstance(item, type) and issubclass(item, BaseEstimator)]
TRANSFORMERS = [cls for cls in CLASSES if hasattr(cls, "transform")]


def plain(cls):
    """With no arguments, but for a network. scikit-learn cannot hash one that has weights."""
    return cls(torch.nn.Sequential(torch.nn.Tanh())) if cls is PretrainedFeatures else cls()


def three_steps(memory=None):
    classifier = BoostedExpmKernelClassifier(random_state=0)
    steps = [("zca", ZCATransformer()), ("myrtle", small_features()), ("flow", classifier)]
    return Pipeline(steps, memory=memory)


@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize(
    "estimator",
    [plain(cls) for cls in CLASSES]
    + [
        BoostedExpmKernelRegressor(features=MyrtleRandomFeatures(n_components=2048)),
        BoostedExpmKernelClassifier(kernel="rbf", batch_size=64, max_iter=5),
    ],
    ids=repr,
)
def test_check_estimator_passes_and_skips_nothing(estimator):
    results = checks.check_estimator(estimator, on_fail=None)
    assert [(r["check_name"], r["exception"]) for r in results if r["status"] != "passed"] == []
    assert len(results) >= (45 if hasattr(estimator, "transform") else 50)


@pytest.mark.parametrize("cls", CLASSES)
def test_column_names_are_checked(cls):
    checks.check_dataframe_column_names_consistency(cls.__name__, plain(cls))


# These checks mix frames and arrays on purpose.
@pytest.mark.filterwarnings("ignore:X .* feature names")
@pytest.mark.parametrize("cls", TRANSFORMERS)
@pytest.mark.parametrize(
    "check",
    [
        checks.check_get_feature_names_out_error,
        checks.check_transformer_get_feature_names_out,
        checks.check_transformer_get_feature_names_out_pandas,
        checks.check_set_output_transform,
        checks.check_set_output_transform_pandas,
        checks.check_global_output_transform_pandas,
    ],
)
def test_feature_names_and_set_output(cls, check):
    # pandas takes seconds to compare frames of the default width.
    narrow = {
        MyrtleRandomFeatures: small_features(),
        VolumeFeatures: VolumeFeatures(small_features()),
    }
    check(cls.__name__, narrow.get(cls, plain(cls)))


@pytest.mark.parametrize("family", ["BoostedExpmKernel", "ConvKernel"])
def test_the_classifier_has_the_regressor_defaults(family):
    classifier, regressor = (
        getattr(sklearn_convkernel, family + kind)() for kind in ("Classifier", "Regressor")
    )
    assert classifier.get_params() == regressor.get_params() | {"class_weight": None}


def test_cross_val_score_on_images(digits):
    assert cross_val_score(three_steps(), *digits, cv=3).mean() > 0.85


def test_parallel_grid_search_over_every_step(digits):
    nested = BoostedExpmKernelClassifier(features=small_features(), random_state=0)
    grid = [
        {"zca__regularization": [1, 10], "myrtle__n_components": [256], "flow__flow_time": [1e3]},
        {"myrtle": ["passthrough"], "flow": [nested], "flow__features__n_components": [8, 512]},
    ]
    serial, parallel = (
        GridSearchCV(three_steps(), grid, cv=2, n_jobs=n_jobs, error_score="raise").fit(*digits)
        for n_jobs in (1, 2)
    )
    scores = parallel.cv_results_["mean_test_score"]
    assert_allclose(scores, serial.cv_results_["mean_test_score"])
    assert scores[3] > scores[2] + 0.2
    assert parallel.score(*digits) > 0.95


def test_pipeline_memory_reuses_fitted_steps(digits, tmp_path):
    # Without a seed, only the cache can give the same networks twice.
    first = three_steps(memory=str(tmp_path)).set_params(myrtle__random_state=None)
    second = clone(first).set_params(flow__flow_time=1e3)
    assert first.fit(*digits)["myrtle"].seed_ == second.fit(*digits)["myrtle"].seed_
    assert second.score(*digits) > 0.95


@every_estimator()
def test_a_clone_refits_to_the_same_model(digits, make):
    model = make().fit(*digits)
    assert_array_equal(outputs(clone(model).fit(*digits), digits[0]), outputs(model, digits[0]))


@every_estimator()
def test_an_image_gets_the_same_result_in_any_company(digits, make):
    images = digits[0] / 255
    model = make().fit(images, digits[1])
    assert_allclose(outputs(model, images[[7, 3]]), outputs(model, images)[[7, 3]], atol=1e-7)


@every_estimator()
def test_pickles_name_no_private_module_and_no_tensor(digits, make):
    operations = pickletools.genops(pickle.dumps(make().fit(*digits)))
    names = {argument for _, argument, _ in operations if isinstance(argument, str)}
    assert {n for n in names if n.startswith(("sklearn", "torch"))} == {"sklearn_convkernel"}


def test_pickles_predict_the_same_in_another_process(digits, tmp_path):
    nested = BoostedExpmKernelRegressor(features=small_features(), kernel="rbf")
    models = [three_steps().fit(*digits), nested.fit(*digits)]
    (tmp_path / "saved").write_bytes(pickle.dumps((models, digits[0])))
    script = """
import pickle, numpy as np
models, images = pickle.load(open("saved", "rb"))
np.save("predicted.npy", [model.predict(images) for model in models])
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    expected = [model.predict(digits[0]) for model in models]
    assert_array_equal(np.load(tmp_path / "predicted.npy"), expected)


def test_refitting_leaves_nothing_of_the_old_model(digits):
    model = BoostedExpmKernelClassifier(kernel="rbf").fit(*digits)
    assert not hasattr(model.set_params(kernel="linear").fit(*digits), "X_fit_")
