"""The ConvSpectrumAnalyzer estimator."""

from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import ClassNamePrefixFeaturesOutMixin
from sklearn.utils.validation import check_is_fitted

from .._runtime.device import resolve_device, to_numpy, to_tensor
from .._runtime.progress import Verbose
from .._sklearn.estimator import all_or_nothing, public
from .._sklearn.parameters import check_choice, check_integer
from ..operators import (
    METHODS,
    Geometry,
    LayerSettings,
    Spectra,
    choose_method,
    compute_norms,
    compute_spectra,
    count_values,
    singular_vectors,
)
from ._base import BaseFilterTransformer, joined
from ._filters import Filters, are_unlike


@public
class ConvSpectrumAnalyzer(ClassNamePrefixFeaturesOutMixin, BaseFilterTransformer):
    """The singular values of convolution layers, their norms, and certified bounds on those.

    A sample is one filter bank. `X` is a torch convolution or Linear layer, which brings its own
    geometry, a list of like layers, or weights `(c_out, c_in, ...)` with perhaps one more leading
    axis for a stack. Biases play no part.

    Parameters
    ----------
    input_size : int or tuple of int, default=32
        The sides of the layer's input. For weights with three or five axes, give a tuple: its
        length says how many axes are spatial.
    method : {"auto", "exact", "circulant", "optimal_circulant"}, default="auto"
        "exact" is the layer as it really runs: a dense SVD, or an iteration for the largest
        `n_values` of a large layer. "circulant" is the periodic convolution, and
        "optimal_circulant" is Chan's, the circulant nearest to the layer. "auto" is "exact" where
        that is cheap for the filters given to `fit`, and otherwise "circulant".
    n_values : int, default=None
        Keep only this many of the largest values.
    stride, dilation : int or tuple of int, default=1
        For weights, as in torch.
    padding : {"same", "valid"}, int or tuple, default="same"
        For weights. "same" gives `ceil(n / stride)` outputs, or `n * stride` if transposed. A
        tuple has a number or a pair `(before, after)` for each axis.
    padding_mode : {"zeros", "circular", "reflect", "replicate"}, default="zeros"
        For weights, as in torch.
    groups : int, default=1
        For weights, as in torch.
    transposed : bool, default=False
        Whether the weights are those of a transposed convolution, `(c_in, c_out, ...)`.
    output_padding : int or tuple of int, default=0
        For transposed weights, as in torch.
    filter_shape : tuple of int, default=None
        The shape of one filter bank. Flat rows need it; without it, a NumPy row of up to 10
        values, but not 9, is a 1x1 filter with one output, unless the rows make a square.
    device : str, default="auto"
        "cpu", "cuda" or "cuda:<n>". "auto" is CUDA where there is one.
    verbose : bool or "auto", default="auto"
        Show a progress bar. "auto" does so for long work in a terminal or a notebook.

    Attributes
    ----------
    singular_values_ : ndarray of shape (n_filters, n_values)
        In descending order, by `method_`. Among unlike layers, shorter spectra end in zeros.
    spectral_norm_ : ndarray of shape (n_filters,)
        The norm of the layer as it really runs, whatever the method, to about five digits. It is
        computed when first read.
    spectral_norm_bounds_ : ndarray of shape (n_filters, 2)
        Certified lower and upper bounds of that norm.
    norms_ : ndarray of shape (n_filters, 3)
        The norm beside its two bounds.
    error_bound_ : ndarray of shape (n_filters,)
        A bound on the Euclidean distance of `singular_values_` from the true values, as a share
        of the length of the true spectrum. The shorter of the two is extended with zeros.
    filter_free_error_bound_ : float
        Such a bound for every filter of this geometry, or inf where none is known.
    method_ : str
        The method that ran.
    filters_ : ndarray of shape (n_filters, c_out, c_in, ...)
        A copy of the weights.
    filter_shape_ : tuple of int
        The shape of one filter bank.
    geometry_ : dict
        The stride, padding and so on. `transform` gives them to weights.
    input_size_ : int or tuple of int
        `input_size` as it was in `fit`.
    estimators_ : list
        Only for a list of unlike layers: a fitted clone for each, which has what cannot be joined.
    n_features_in_ : int
        The number of weights in a filter bank.

    References
    ----------
    E. Grishina, "Analysis of the Singular Values of Convolutional Layers of Neural Networks", 2023.

    H. Sedghi, V. Gupta and P. Long, "The Singular Values of Convolutional Layers", 2019.

    Examples
    --------
    >>> from sklearn_convkernel import ConvSpectrumAnalyzer
    >>> analyzer = ConvSpectrumAnalyzer(input_size=(5,)).fit([[[1, 2, 3]]])
    >>> analyzer.singular_values_.round(3)
    array([[5.539, 4.296, 2.712, 1.872, 0.083]])
    >>> analyzer.set_params(method="circulant").fit_transform([[[1, 2, 3]]]).round(3)
    array([[6.   , 3.754, 3.754, 1.706, 1.706]])
    >>> analyzer.spectral_norm_.round(3), analyzer.error_bound_.round(3)
    (array([5.539]), array([0.408]))
    """

    def __init__(
        self,
        input_size: int | tuple[int, ...] = 32,
        *,
        method: str = "auto",
        n_values: int | None = None,
        stride: int | tuple[int, ...] = 1,
        padding: Any = "same",
        padding_mode: str = "zeros",
        dilation: int | tuple[int, ...] = 1,
        groups: int = 1,
        transposed: bool = False,
        output_padding: int | tuple[int, ...] = 0,
        filter_shape: tuple[int, ...] | None = None,
        device: str = "auto",
        verbose: Verbose = "auto",
    ) -> None:
        self.input_size = input_size
        self.method = method
        self.n_values = n_values
        self.stride = stride
        self.padding = padding
        self.padding_mode = padding_mode
        self.dilation = dilation
        self.groups = groups
        self.transposed = transposed
        self.output_padding = output_padding
        self.filter_shape = filter_shape
        self.device = device
        self.verbose = verbose

    @all_or_nothing
    def fit(self, X: Any, y: Any = None) -> Self:
        """Compute the spectra of the layers or weights.

        Parameters
        ----------
        X : layer, list of layers, or array-like of shape ([n_filters,] c_out, c_in, ...)
        y : ignored
        """
        check_choice("method", self.method, METHODS)
        if self.n_values is not None:
            check_integer("n_values", self.n_values, 1)
        if self.input_size is None:
            raise ValueError(
                "A spectrum needs an input_size. For a bound on the norm at every size, use "
                "spectral_norm_bound."
            )
        if are_unlike(X):
            self._fit_each(X, ("singular_values_", "error_bound_"), "constant")
            return self
        filters, geometry = self._read(X, reset=True)
        self.method_ = self.method
        if self.method == "auto":
            self.method_ = choose_method(filters.stack, geometry, self.n_values)
        spectra = self._spectra(filters, geometry)
        self.singular_values_ = _to_result(spectra, filters)
        self.error_bound_ = to_numpy(spectra.error_bounds)
        self.filter_free_error_bound_ = spectra.filter_free_error_bound
        self.filters_ = to_numpy(filters.stack.double()).astype(filters.result_dtype)
        self.input_size_ = self.input_size
        return self

    def transform(self, X: Any) -> np.ndarray:
        """The singular values of other filters of the fitted shape.

        Parameters
        ----------
        X : layer, list of layers, or array-like of shape ([n_filters,] c_out, c_in, ...)

        Returns
        -------
        values : ndarray of shape (n_filters, n_values)
        """
        if hasattr(self, "estimators_"):
            return joined(self._transform_each(X))
        filters, geometry = self._read(X, reset=False)
        return _to_result(self._spectra(filters, geometry), filters)

    def fit_transform(self, X: Any, y: Any = None) -> np.ndarray:
        """Fit, and return a copy of `singular_values_`."""
        return self.fit(X).singular_values_.copy()

    def singular_vectors(self, n_vectors: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """The inputs that each fitted layer stretches most, as it really runs, and their outputs.

        Parameters
        ----------
        n_vectors : int, default=1
            How many, from the largest singular value down.

        Returns
        -------
        inputs : ndarray of shape (n_filters, n_vectors, c_in, ...)
            Orthonormal. Those of a Linear layer have no spatial axes.
        outputs : ndarray of shape (n_filters, n_vectors, c_out, ...)
            What the layer makes of them, without its bias. Their lengths are the singular values.
        """
        check_integer("n_vectors", n_vectors, 1)
        filters, geometry = self._fitted()
        pair = singular_vectors(
            filters, geometry, n_vectors, self.geometry_["transposed"], self.verbose
        )
        inputs, outputs = (
            to_numpy(images[..., 0] if self.geometry_["is_linear"] else images) for images in pair
        )
        return inputs.astype(self.filters_.dtype), outputs.astype(self.filters_.dtype)

    @property
    def spectral_norm_(self) -> np.ndarray:
        return self.norms_[:, 0]

    @property
    def spectral_norm_bounds_(self) -> np.ndarray:
        return self.norms_[:, 1:]

    @cached_property
    def norms_(self) -> np.ndarray:
        """`spectral_norm_` beside its bounds. On a large layer they cost as much as a spectrum."""
        if hasattr(self, "estimators_"):
            return joined([own.norms_ for own in self.estimators_])
        norms = compute_norms(*self._fitted(), self.verbose, dense=self.method_ == "exact")
        return np.stack([to_numpy(column) for column in norms], axis=1)

    @property
    def _n_features_out(self) -> int:
        return self.singular_values_.shape[1]

    def _fitted(self) -> tuple[torch.Tensor, Geometry]:
        check_is_fitted(self)
        if hasattr(self, "estimators_"):
            raise ValueError("These layers are unlike. Ask one of estimators_, which has one each.")
        geometry = LayerSettings(**self.geometry_).geometry(self.filter_shape_, self.input_size_)
        return to_tensor(self.filters_, resolve_device(self.device), np.float64), geometry

    def _spectra(self, filters: Filters, geometry: Geometry) -> Spectra:
        n_values = count_values(filters.stack, geometry, self.method_)
        n_values = min(n_values, self.n_values or n_values)
        return compute_spectra(filters.stack, geometry, self.method_, n_values, self.verbose)


def _to_result(spectra: Spectra, filters: Filters) -> np.ndarray:
    if not spectra.values.max() <= np.finfo(filters.result_dtype).max:
        raise ValueError(f"The singular values overflow {filters.result_dtype}. Scale X down.")
    return to_numpy(spectra.values).astype(filters.result_dtype, copy=False)
