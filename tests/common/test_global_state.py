import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from sklearn.pipeline import make_pipeline

from sklearn_convkernel import BoostedExpmKernelClassifier, MyrtleRandomFeatures, ZCATransformer
from tests.models import every_estimator, outputs


def global_state():
    return (
        torch.get_num_threads(),
        torch.get_default_dtype(),
        torch.is_grad_enabled(),
        torch.get_rng_state().tolist(),
        torch.backends.cudnn.conv.fp32_precision,
        torch.backends.cuda.matmul.fp32_precision,
        torch.backends.mkldnn.matmul.fp32_precision,
        np.random.get_bit_generator().state["state"]["pos"],
    )


@contextmanager
def changed(setter, value, usual):
    setter(value)
    try:
        yield
    finally:
        setter(usual)


@pytest.mark.parametrize(
    "setting",
    [
        lambda: torch.autocast("cpu"),
        torch.inference_mode,
        lambda: torch.device("meta"),
        lambda: changed(torch.set_default_dtype, torch.float64, torch.float32),
        lambda: changed(torch.set_float32_matmul_precision, "medium", "highest"),
    ],
    ids=["autocast", "inference mode", "default device", "default dtype", "bfloat16 products"],
)
def test_the_callers_torch_settings_have_no_effect_and_are_kept(digits, setting):
    features = MyrtleRandomFeatures(n_components=1100, backend="torch", random_state=0)
    classifier = BoostedExpmKernelClassifier(batch_size=100, max_iter=2, random_state=0)
    model = make_pipeline(ZCATransformer(), features, classifier)
    expected = model.fit(*digits).decision_function(digits[0])
    with setting():
        before = global_state()
        assert_array_equal(model.fit(*digits).decision_function(digits[0]), expected)
        assert global_state() == before


@every_estimator()
def test_an_unseeded_fit_leaves_the_global_generators_alone(digits, make):
    before = global_state()
    model = make()
    model.set_params(**dict.fromkeys({"random_state"} & model.get_params().keys()))
    outputs(model.fit(*digits), digits[0])
    assert global_state() == before


@every_estimator()
def test_progress_shows_a_time_estimate_only_when_asked(digits, make, capsys):
    outputs(make().fit(*digits), digits[0])
    assert capsys.readouterr() == ("", "")
    outputs(make().set_params(verbose=True).fit(*digits), digits[0])
    assert " left" in capsys.readouterr().err


def test_importing_starts_no_cuda_and_loads_no_compiler():
    script = """
import sys, torch, sklearn_convkernel
print(torch.cuda.is_initialized(), "numba" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False False\n"
