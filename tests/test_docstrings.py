import doctest
import inspect

import pytest
from numpydoc.docscrape import NumpyDocString

import sklearn_convkernel
from sklearn_convkernel import (
    CapHandle,
    FeatureSource,
    LayerNorms,
    ModelReport,
    datasets,
    nn,
    plot,
)

PUBLIC = [
    item
    for module in (sklearn_convkernel, datasets, nn, plot)
    for name in module.__all__
    if callable(item := getattr(module, name))
]
RESULTS = (CapHandle, LayerNorms, ModelReport)


def parameters(item):
    entries = NumpyDocString(inspect.getdoc(item))["Parameters"]
    return {name.lstrip("*"): entry for entry in entries for name in entry.name.split(", ")}


@pytest.mark.parametrize("item", PUBLIC, ids=lambda item: item.__name__)
def test_everything_public_has_an_example_and_lists_its_parameters(item):
    assert doctest.DocTestParser().get_examples(item.__doc__)
    if item not in (*RESULTS, FeatureSource):
        assert set(parameters(item)) == set(inspect.signature(item).parameters)


@pytest.mark.parametrize("family", ["BoostedExpmKernel", "ConvKernel"])
def test_the_classifier_describes_its_parameters_as_the_regressor_does(family):
    described = parameters(getattr(sklearn_convkernel, f"{family}Classifier"))
    del described["class_weight"]
    assert described == parameters(getattr(sklearn_convkernel, f"{family}Regressor"))
