import numpy as np
import pytest
from numpy.testing import assert_allclose

from sklearn_convkernel import bidiagonal_bounds, bidiagonal_singular_values
from tests.spectrum.references import singular_values


@pytest.mark.parametrize("n", [1, 2, 3, 4, 17, 64])
def test_values_and_bounds_against_the_matrix(n):
    threshold = (n + 1) / n
    ratios = [
        0,
        1e-300,
        1e-9,
        0.3,
        1,
        threshold - 1e-12,
        threshold,
        threshold + 1e-12,
        2,
        100,
        1e30,
    ]
    for t0, t1 in [(0, 0), (0, 2), *((t0, ratio) for t0 in (1, -1) for ratio in ratios)]:
        shift, tolerance = np.eye(n, k=1), 1e-14 * max(abs(t0), abs(t1))
        expected = singular_values(t0 * np.eye(n) + t1 * shift)
        assert_allclose(bidiagonal_singular_values(t0, t1, n), expected, atol=tolerance, rtol=0)
        lower, upper = bidiagonal_bounds(t0, t1, n).T
        assert ((lower - tolerance <= expected) & (expected <= upper + tolerance)).all()
        periodic = singular_values(t0 * np.eye(n) + t1 * np.roll(np.eye(n), 1, axis=1))
        values = bidiagonal_singular_values(t0, t1, n, circulant=True)
        assert_allclose(values, periodic, atol=tolerance)


@pytest.mark.parametrize(
    ("taps", "expected"),
    [
        ((2, 1), [2.851212, 2.432922, 1.837188, 1.255477]),
        ((1, 2), [2.826838, 2.332247, 1.600196, 0.094788]),
        ((1, 1.25), [2.112556, 1.715976, 1.103419, 0.25]),
    ],
)
def test_worked_examples(taps, expected):
    assert_allclose(bidiagonal_singular_values(*taps, 4), expected, atol=1e-6)


@pytest.mark.parametrize(("t1", "n"), [(2, 60), (2, 1000), (1.0001, 50_000), (0.5, 50_000)])
def test_the_values_multiply_to_the_determinant_however_small_the_last(t1, n):
    assert np.log(bidiagonal_singular_values(1, t1, n)).sum() == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize("arguments", [(1, np.nan, 3), (1, 2, 0), (1, 2, 2.5), ("1", 2, 3)])
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(ValueError, match="must be"):
        bidiagonal_singular_values(*arguments)
