"""The SpectralNormProjector estimator."""

from typing import Any, Self

import torch
from sklearn.base import OneToOneFeatureMixin
from torch import nn

from .._runtime.device import to_numpy
from .._runtime.progress import Verbose
from .._sklearn.estimator import all_or_nothing, public, refuse_data_frames
from ..layers import has_plain_weight, parametrized_error, with_weight
from ..operators import MAX_ITER, TOL, Cap, Projection, length, normalize, per_bank, repeat_last
from ._base import BaseFilterTransformer
from ._filters import Filters, are_unlike, to_array


@public
class SpectralNormProjector(OneToOneFeatureMixin, BaseFilterTransformer):
    """Cap the norm of convolution layers, moving their weights little.

    Singular values above `max_norm` are clipped, and the others are left alone as far as the
    filter's size allows. On return, the layer as it really runs has a certified norm of at most
    `max_norm`, with its weights rounded to their dtype, however early the iteration stopped. A
    filter that is already certified comes back unchanged.

    `X` is as for `ConvSpectrumAnalyzer`. A layer gives a new layer, and weights give an array of
    their shape.

    Parameters
    ----------
    max_norm : float, default=1.0
        The cap.
    input_size : int or tuple of int, default=None
        The sides of the layer's input. None bounds the norm at every size, which is stricter.
    method : {"extrapolated", "alternating", "nearest"}, default="extrapolated"
        "alternating" is Sedghi's method. "extrapolated" lengthens its steps, and needs about a
        tenth as many. "nearest" goes on from there to the nearest certified filter, which is
        a few percent nearer and takes dozens of steps.
    max_iter : int, default=200
        The most steps. With 0, filters are only rescaled.
    tol : float, default=0.003
        Stop when the norm is within this share of `max_norm`, and scale the rest away. "nearest"
        stops when no filter can be nearer by more than this share.
    stride, padding, padding_mode, dilation, groups, transposed, output_padding, filter_shape
        The geometry of weights, as for `ConvSpectrumAnalyzer`.
    device : str, default="auto"
        "cpu", "cuda" or "cuda:<n>". "auto" is CUDA where there is one.
    verbose : bool or "auto", default="auto"
        Show a progress bar. "auto" does so for long work in a terminal or a notebook.

    Attributes
    ----------
    n_iter_ : int
        The most steps that a filter given to `fit` took. Finding that it needs none counts as one.
    norm_history_ : ndarray of shape (n_filters, n_iter + 1)
        The certified norm at the start, and an estimate of it after each step. A filter that
        stopped early repeats its last value.
    certified_norm_ : ndarray of shape (n_filters,)
        An upper bound on the norm of each result. It is at most `max_norm`.
    distance_ : ndarray of shape (n_filters,)
        How far the weights moved, in Frobenius norm.
    relative_distance_ : ndarray of shape (n_filters,)
        That distance as a share of the Frobenius norm of the weights.
    filter_shape_ : tuple of int
        The shape of one filter bank.
    geometry_ : dict
        The stride, padding and so on. `transform` gives them to weights.
    estimators_ : list
        Only for a list of unlike layers: a fitted clone for each, which has what cannot be joined.
    n_features_in_ : int
        The number of weights in a filter bank.

    References
    ----------
    H. Sedghi, V. Gupta and P. Long, "The Singular Values of Convolutional Layers", 2019.

    E. Grishina, "Analysis of the Singular Values of Convolutional Layers of Neural Networks", 2023.

    Examples
    --------
    >>> import torch
    >>> from sklearn_convkernel import ConvSpectrumAnalyzer, SpectralNormProjector
    >>> conv = torch.nn.Conv2d(8, 16, 3, padding=1)
    >>> capped = SpectralNormProjector(max_norm=0.5).fit_transform(conv)
    >>> bool(0.45 < ConvSpectrumAnalyzer(input_size=32).fit(capped).spectral_norm_[0] <= 0.5)
    True
    """

    def __init__(
        self,
        max_norm: float = 1.0,
        *,
        input_size: int | tuple[int, ...] | None = None,
        method: str = "extrapolated",
        max_iter: int = MAX_ITER,
        tol: float = TOL,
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
        self.max_norm = max_norm
        self.input_size = input_size
        self.method = method
        self.max_iter = max_iter
        self.tol = tol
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

    def fit(self, X: Any, y: Any = None) -> Self:
        """Cap the layers or weights, and keep the account of it.

        Parameters
        ----------
        X : layer, list of layers, or array-like of shape ([n_filters,] c_out, c_in, ...)
        y : ignored
        """
        (self._fit_unlike if are_unlike(X) else self._fit)(X)
        return self

    def transform(self, X: Any) -> Any:
        """Cap filters of the fitted shape. `X` itself is left as it is.

        Parameters
        ----------
        X : layer, list of layers, or array-like of shape ([n_filters,] c_out, c_in, ...)

        Returns
        -------
        capped : layer, list of layers, or ndarray of the shape of X
        """
        if hasattr(self, "estimators_"):
            return self._transform_each(X)
        return self._result(X, *self._project(X, reset=False))

    def fit_transform(self, X: Any, y: Any = None) -> Any:
        """Fit, and return the capped filters without capping them twice."""
        return self._fit_unlike(X) if are_unlike(X) else self._result(X, *self._fit(X))

    @all_or_nothing
    def _fit_unlike(self, layers: Any) -> list[Any]:
        names = "norm_history_", "certified_norm_", "distance_", "relative_distance_"
        capped = self._fit_each(layers, names, "edge")
        self.n_iter_ = max(own.n_iter_ for own in self.estimators_)
        return capped

    @all_or_nothing
    def _fit(self, X: Any) -> tuple[Filters, Projection]:
        filters, projection = self._project(X, reset=True)
        history = projection.history
        self.n_iter_ = max(1, history.shape[1] - 1)
        self.norm_history_ = to_numpy(repeat_last(history, self.n_iter_ + 1))
        self.certified_norm_ = to_numpy(projection.bounds)
        before, scales = normalize(filters.stack.double().flatten(2)[..., None])
        moves = length(projection.filters.flatten(2)[..., None] / per_bank(scales) - before)
        self.distance_ = to_numpy(moves * scales)
        self.relative_distance_ = to_numpy(torch.where(moves > 0, moves / length(before), 0))
        return filters, projection

    def _project(self, X: Any, reset: bool) -> tuple[Filters, Projection]:
        cap = Cap(self.max_norm, self.method, self.max_iter, self.tol)
        filters, geometry = self._read(X, reset=reset)
        if not all(map(has_plain_weight, filters.layers)):
            raise parametrized_error("the layer")
        return filters, cap.apply(filters.stack, geometry, verbose=self.verbose)

    def _result(self, X: Any, filters: Filters, projection: Projection) -> Any:
        if len(filters.given_shape) != 2:
            refuse_data_frames(self, "layers or filter banks")
        if not filters.layers:
            return to_array(projection.filters).reshape(filters.given_shape)
        layers = list(map(with_weight, filters.layers, projection.filters))
        return layers[0] if isinstance(X, nn.Module) else layers
