import pytest

from sklearn_convkernel.operators import _certificate, _spectra


@pytest.fixture(params=["as small", "as large"])
def either_route(request, monkeypatch):
    """Runs a test twice: the second time, small layers get the treatment of large ones."""
    if request.param == "as large":
        monkeypatch.setattr(_certificate, "_MOST_ENTRIES", 0)
        monkeypatch.setattr(_spectra, "_CHEAP_DENSE_COST", 0)
