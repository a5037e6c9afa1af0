import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import config_context
from sklearn.base import BaseEstimator
from sklearn.frozen import FrozenEstimator
from sklearn.gaussian_process.kernels import RBF
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import FunctionTransformer, StandardScaler, TargetEncoder
from torchvision.transforms import v2

from sklearn_convkernel import (
    BoostedExpmKernelClassifier,
    BoostedExpmKernelRegressor,
    MyrtleRandomFeatures,
    ZCATransformer,
)
from tests.models import outputs, small_features
from tests.simulated_cuda import simulated_cuda


def test_frozen_steps_are_used_as_they_are(digits):
    images, labels = digits
    steps = make_pipeline(ZCATransformer(), small_features()).fit(images)
    plain = BoostedExpmKernelClassifier(random_state=0)
    plain.fit(steps.transform(images[:100]), labels[:100])
    nested = BoostedExpmKernelClassifier(
        preprocess=FrozenEstimator(steps[0]), features=FrozenEstimator(steps[1]), random_state=0
    ).fit(images[:100], labels[:100])
    assert_allclose(outputs(nested, images), outputs(plain, steps.transform(images)), atol=1e-4)


@pytest.mark.parametrize("dtype", [np.uint8, bool])
@pytest.mark.parametrize(
    "settings",
    [{"kernel": lambda left, right: left @ right.T}, {"preprocess": FunctionTransformer(np.diff)}],
)
def test_the_users_code_never_gets_integers(digits, settings, dtype):
    rows, labels = digits[0].reshape(300, -1).astype(dtype), digits[1]
    model = BoostedExpmKernelClassifier(random_state=0, **settings)
    expected = outputs(model.fit(np.float32(rows), labels), np.float32(rows))
    assert_array_equal(outputs(model.fit(rows, labels), rows), expected)


def halving_kernel(left, right, in_place):
    halved = np.divide(right, 2, out=right if in_place and right is not left else None)
    return left @ halved.T


@pytest.mark.parametrize(
    "make",
    [
        lambda in_place: {"preprocess": StandardScaler(copy=not in_place)},
        lambda in_place: {"features": StandardScaler(copy=not in_place), "kernel": "rbf"},
        lambda in_place: {"kernel": lambda left, right: halving_kernel(left, right, in_place)},
    ],
)
def test_the_users_code_may_work_in_place(digits, make):
    rows, labels = digits[0].reshape(300, -1) / 255, digits[1]
    expected = BoostedExpmKernelClassifier(random_state=0, **make(False)).fit(rows, labels)
    model, given = BoostedExpmKernelClassifier(random_state=0, **make(True)), rows.copy()
    model.fit(given, labels).predict(given)
    assert_array_equal(given, rows)
    assert_allclose(outputs(model, rows), outputs(expected, rows))


def test_nested_steps_ignore_a_global_wish_for_data_frames(digits):
    steps = make_pipeline(ZCATransformer(), small_features())
    model = BoostedExpmKernelClassifier(features=steps, random_state=0)
    expected = outputs(model.fit(*digits), digits[0])
    with config_context(transform_output="pandas"):
        assert_array_equal(outputs(model.fit(*digits), digits[0]), expected)


@pytest.mark.parametrize("step", [TargetEncoder(), make_pipeline(TargetEncoder())])
def test_a_step_that_would_leak_the_labels_is_refused(digits, step):
    with pytest.raises(ValueError, match=r"TargetEncoder in preprocess would leak.*Pipeline"):
        BoostedExpmKernelClassifier(preprocess=step).fit(*digits)


def test_a_frozen_target_encoder_leaks_nothing(rng):
    X = rng.integers(5, size=(200, 1)).astype(float)
    y = np.sin(3 * X[:, 0])
    frozen = FrozenEstimator(TargetEncoder().fit(X[:100], y[:100]))
    for step in (frozen, make_pipeline(frozen)):
        assert BoostedExpmKernelRegressor(preprocess=step).fit(X[100:], y[100:]).score(X, y) > 0.99


def test_a_kernel_keeps_what_was_set_on_it_before_the_fit(digits):
    class Scaled(BaseEstimator):
        gamma = 1

        def __call__(self, left, right):
            return rbf_kernel(left, right, self.gamma)

    rows, labels, kernel = digits[0].reshape(300, -1), digits[1], Scaled()
    kernel.gamma = 1e-6
    model = BoostedExpmKernelClassifier(kernel=kernel).fit(rows[:200], labels[:200])
    kernel.gamma = 1
    assert model.score(rows[200:], labels[200:]) > 0.9


@pytest.mark.parametrize("step", [np.log1p, v2.Normalize([0.5], [0.2])])
def test_a_function_in_place_of_a_transformer_is_pointed_to_its_wrapper(digits, step):
    with pytest.raises(ValueError, match="FunctionTransformer"):
        BoostedExpmKernelClassifier(preprocess=step).fit(*digits)


def test_the_parts_of_a_step_get_seeds_of_their_own_and_the_owners_device(digits):
    union = make_union(*(MyrtleRandomFeatures(n_components=64) for _ in range(2)))
    model = BoostedExpmKernelClassifier(features=union, device="cpu", random_state=0)
    with simulated_cuda() as card:
        model.fit(*digits).predict(digits[0])
    assert card.n_operations_on_card == 0
    first, second = (part for _, part in model.features_.transformer_list)
    assert first.seed_ != second.seed_
    assert first.device == "auto"


@pytest.mark.parametrize(
    ("model", "change"),
    [
        (ZCATransformer(), {"normalize": True}),
        (small_features(), {"invariance": "flip", "bias": 0}),
        (BoostedExpmKernelClassifier(), {"kernel": "rbf"}),
        (BoostedExpmKernelClassifier(kernel="poly"), {"degree": 2, "coef0": 5}),
        (BoostedExpmKernelClassifier(solver="dual", fit_intercept=False), {"fit_intercept": True}),
        (
            BoostedExpmKernelClassifier(
                preprocess=FunctionTransformer(lambda X: X.reshape(len(X), -1)), kernel=RBF(500)
            ),
            {"kernel__length_scale": 5},
        ),
    ],
)
def test_a_fitted_model_changes_only_when_it_is_fitted_again(digits, model, change):
    expected = outputs(model.fit(*digits), digits[0])
    assert_array_equal(outputs(model.set_params(**change), digits[0]), expected)
