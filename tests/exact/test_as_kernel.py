import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC

from sklearn_convkernel import (
    BoostedExpmKernelClassifier,
    BoostedExpmKernelRegressor,
    MyrtleKernel,
    ZCATransformer,
)
from sklearn_convkernel.design import _design
from sklearn_convkernel.myrtle.exact import _gram
from sklearn_convkernel.myrtle.exact._gram import Gram
from tests.memory import needs_glibc, peak_growth
from tests.references import relative_error


@pytest.fixture
def split(digits):
    images, labels = digits
    return images[:150], labels[:150], images[150:], labels[150:]


@pytest.mark.parametrize("cls", [BoostedExpmKernelClassifier, BoostedExpmKernelRegressor])
@pytest.mark.parametrize("batch_size", [60, 2560])
def test_nested_equals_precomputed_in_a_pipeline(split, monkeypatch, cls, batch_size):
    monkeypatch.setattr(_design, "_VALUES_PER_CALL", 150 * 40)
    train, labels, test, _ = split
    settings = {"batch_size": batch_size, "max_iter": 5, "random_state": 0}
    nested = cls(preprocess=ZCATransformer(), kernel=MyrtleKernel(), **settings)
    chained = make_pipeline(ZCATransformer(), MyrtleKernel(), cls(kernel="precomputed", **settings))
    assert_allclose(
        nested.fit(train, labels).predict(test), chained.fit(train, labels).predict(test), atol=1e-5
    )
    assert not hasattr(nested.kernel, "X_fit_")


def test_float32_predicts_as_float64_does(split):
    train, labels, test, truth = split
    single, double = (
        BoostedExpmKernelClassifier(
            kernel=MyrtleKernel("myrtle5", precision=precision), random_state=0
        ).fit(train[:80] / 255, labels[:80])
        for precision in ("float32", "float64")
    )
    outputs = [model.decision_function(test[:60] / 255) for model in (single, double)]
    assert relative_error(*outputs) < 1e-3
    assert_array_equal(outputs[0].argmax(axis=1), outputs[1].argmax(axis=1))
    assert single.score(test / 255, truth) > 0.75


def test_in_an_svc(split):
    train, labels, test, truth = split
    direct = SVC(kernel=MyrtleKernel(), C=1e4).fit(train, labels)
    chained = make_pipeline(MyrtleKernel(), SVC(kernel="precomputed", C=1e4)).fit(train, labels)
    assert_array_equal(direct.decision_function(test), chained.decision_function(test))
    assert direct.score(test, truth) > 0.8


def test_estimators_that_call_row_by_row_are_sent_to_precomputed():
    with pytest.raises(ValueError, match=r"one flat row of 64 values.*kernel='precomputed'"):
        KernelRidge(kernel=MyrtleKernel(image_shape=(8, 8))).fit(np.ones((2, 64)), [0, 1])


def test_a_search_reaches_the_nested_kernel(split):
    grid = {"kernel__activation": ["gaussian", "relu"], "kernel__architecture": [(1,), "myrtle5"]}
    model = BoostedExpmKernelRegressor(kernel=MyrtleKernel(), random_state=0)
    search = GridSearchCV(model, grid, cv=2, error_score="raise").fit(*split[:2])
    assert len(set(search.cv_results_["mean_test_score"])) == 4


def test_the_bias_follows_the_training_side(split):
    train, _, test, _ = split
    fitted = MyrtleKernel().fit(train[:9])
    assert_array_equal(MyrtleKernel()(test[:3] // 2, train[:9]), fitted.transform(test[:3] // 2))
    assert_array_equal(fitted(test[:3], train[:2]), fitted.transform(test[:3])[:, :2])


def test_a_fitted_kernel_keeps_its_images_and_settings(split):
    train = split[0][:9].copy()
    kernel = MyrtleKernel().fit(train)
    expected = kernel.transform(split[2][:3])
    train[:] = 0
    kernel.set_params(activation="relu", architecture="myrtle5", bias=1, final_activation=True)
    assert_array_equal(kernel.transform(split[2][:3]), expected)


@pytest.mark.parametrize("roomy", [True, False])
def test_a_fit_computes_one_matrix_and_keeps_one_copy_of_the_images(
    split, monkeypatch, keep, roomy
):
    calls, compute = [], Gram.compute
    monkeypatch.setattr(Gram, "compute", lambda *arguments: calls.append(1) or compute(*arguments))
    keep("all" if roomy else "nothing")
    model = BoostedExpmKernelClassifier(kernel=MyrtleKernel(), batch_size=60, max_iter=3)
    loaded = pickle.loads(pickle.dumps(model.fit(*split[:2])))
    assert len(calls) == 1
    assert loaded.X_fit_ is loaded.kernel_.X_fit_


def test_the_nested_kernel_follows_its_owners_verbose(split, capsys):
    model = BoostedExpmKernelClassifier(kernel=MyrtleKernel(), verbose=True).fit(*split[:2])
    assert "Myrtle kernel" in capsys.readouterr().err
    model.set_params(verbose=False).predict(split[2][:3])
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("backend", ["fused", "torch"])
def test_large_images_are_sent_to_the_random_features(backend):
    images = np.zeros((2, 2000, 2000), np.uint8)
    model = BoostedExpmKernelRegressor(kernel=MyrtleKernel(backend=backend, device="cpu"))
    with pytest.raises(MemoryError, match=r"2000x2000 pixels.*MyrtleRandomFeatures"):
        model.fit(images, [0, 1])


@pytest.mark.parametrize(
    ("sides", "invariance"), [((1, 1500), None), ((1000, 1), None), ((1, 700), "dihedral")]
)
@needs_glibc
def test_thin_images_are_refused_where_they_would_not_fit(rng, free_memory, sides, invariance):
    images = rng.random((1, *sides))
    kernel = MyrtleKernel((1, 1, 1), invariance=invariance, device="cpu")
    kernel(images[:, :2, :2])  # Loads the compiled code.
    peak = peak_growth(lambda: kernel(images))
    free_memory(0.9 * peak)
    with pytest.raises(MemoryError, match="MyrtleRandomFeatures"):
        kernel(images)


def test_many_images_against_a_few_need_no_larger_tiles(rng, free_memory, monkeypatch):
    monkeypatch.setattr(_gram, "_LONGEST_SMALL_SIDE", 100)
    images = rng.random((12_800, 1, 1))
    kernel = MyrtleKernel((1,) * 9, device="cpu").fit(images[:2])
    expected = kernel.transform(images[-3:])
    free_memory(250_000)
    assert_array_equal(kernel.transform(images)[-3:], expected)


def test_too_many_images_are_sent_to_the_random_features():
    with pytest.raises(MemoryError, match=r"4,000\.00 GB.*MyrtleRandomFeatures"):
        MyrtleKernel()(np.ones((10**6, 2, 2), np.uint8))


def test_two_sets_of_images_must_have_one_shape():
    with pytest.raises(ValueError, match=r"shape \(6, 4\).*shape \(4, 6\)"):
        MyrtleKernel()(np.ones((2, 6, 4)), np.ones((2, 4, 6)))
