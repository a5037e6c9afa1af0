import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import FunctionTransformer

from sklearn_convkernel import BoostedExpmKernelClassifier, MyrtleRandomFeatures, ZCATransformer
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
    ],
)
def test_a_fitted_model_changes_only_when_it_is_fitted_again(digits, model, change):
    expected = outputs(model.fit(*digits), digits[0])
    assert_array_equal(outputs(model.set_params(**change), digits[0]), expected)
