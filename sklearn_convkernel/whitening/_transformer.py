"""The ZCATransformer estimator."""

from typing import Any, Self

import numpy as np
from sklearn.base import OneToOneFeatureMixin
from sklearn.utils.validation import check_array, check_is_fitted

from .._common.device import float_dtype, full_precision, resolve_device, to_numpy, to_tensor
from .._common.estimator import ArrayTransformer, all_or_nothing, public, refuse_data_frames
from .._common.inputs import check_same_shape, from_containers, validate_samples
from .._common.memory import HOST, TILE_VALUES, require_memory, spans
from .._common.parameters import check_choice, check_integer, check_number, check_verbose, draw_seed
from .._common.progress import Verbose, progress
from ._zca import Whitening, decompose, whitening_gains

_LARGEST_EXACT_SIDE = 4096
_LOW_RANK = 1024
_MOST_COMPONENT_VALUES = 2**27
# Fewer rows at a time would read all the components for too little work.
_FEWEST_ROWS_PER_TILE = 64


@public
class ZCATransformer(OneToOneFeatureMixin, ArrayTransformer):
    """Decorrelate the pixels of images, and keep them images.

    Along each principal axis of the training data, with variance `v`, the centred data is
    multiplied by `(v + regularization * mean_variance) ** -0.5`. The directions outside the span
    of the axes are kept, and share the variance that is left over. Samples may have any shape,
    and come back in that shape.

    Parameters
    ----------
    regularization : float or "auto", default="auto"
        The ridge on the variances, as a share of a pixel's mean variance. 0 decorrelates the
        training data fully. "auto" is `max(1, n_pixels / n_samples)`.
    n_components : int or "auto", default="auto"
        The most principal axes to find. "auto" takes all of them if there are at most 4,096
        samples or pixels, and otherwise 1,024; in either case no more than 2**27 / n_pixels.
    normalize : bool, default=False
        The thesis's form: centre each sample on its own mean and scale it to unit length, in
        place of centring on the training mean. This discards brightness and contrast.
    solver : {"auto", "exact", "randomized"}, default="auto"
        "exact" decomposes the pixels' covariance or the samples' Gram matrix, whichever is
        smaller. "randomized" forms neither. "auto" takes it when both sides are above 4,096
        and at most a quarter of the axes are wanted.
    device : str, default="auto"
        "cpu", "cuda" or "cuda:<n>". "auto" is CUDA where there is one.
    random_state : int, RandomState instance or None, default=None
        Seeds the randomized solver.
    verbose : bool or "auto", default="auto"
        Show a progress bar. "auto" does so for long work in a terminal or a notebook.

    Attributes
    ----------
    mean_ : ndarray of shape (n_pixels,)
        The training mean, or zeros with `normalize=True`.
    components_ : ndarray of shape (n_components, n_pixels)
        The principal axes. Directions without variance are left out.
    explained_variance_, gains_ : ndarray of shape (n_components,)
        The variance along each axis, and the factor by which it is multiplied.
    complement_gain_ : float
        The factor for all other directions.
    n_components_, regularization_, normalize_, solver_
        What the parameters of these names came to.
    input_shape_ : tuple of int
        The shape of a sample.
    n_features_in_ : int
        The number of values in a sample.

    Examples
    --------
    >>> import numpy as np
    >>> from sklearn.datasets import load_digits
    >>> from sklearn_convkernel import ZCATransformer
    >>> images = load_digits().images
    >>> zca = ZCATransformer().fit(images)
    >>> whitened = zca.transform(images)
    >>> whitened.shape
    (1797, 8, 8)
    >>> np.allclose(zca.inverse_transform(whitened), images)
    True
    """

    def __init__(
        self,
        regularization: float | str = "auto",
        *,
        n_components: int | str = "auto",
        normalize: bool = False,
        solver: str = "auto",
        device: str = "auto",
        random_state: Any = None,
        verbose: Verbose = "auto",
    ) -> None:
        self.regularization = regularization
        self.n_components = n_components
        self.normalize = normalize
        self.solver = solver
        self.device = device
        self.random_state = random_state
        self.verbose = verbose

    @all_or_nothing
    def fit(self, X: Any, y: Any = None) -> Self:
        """Find the principal axes of the samples.

        Parameters
        ----------
        X : array-like of shape (n_samples, ...)
        y : ignored
        """
        check_number("regularization", self.regularization, allow_zero=True, or_else="auto")
        check_integer("n_components", self.n_components, 1, or_else="auto")
        check_choice("normalize", self.normalize, (True, False))
        check_choice("solver", self.solver, ("auto", "exact", "randomized"))
        check_verbose(self.verbose)
        device = resolve_device(self.device)
        samples = validate_samples(self, X, reset=True)
        rows = samples.reshape(len(samples), -1)
        n_rows, width = rows.shape

        rank, self.solver_ = self._choose_rank_and_solver(n_rows, width)
        dtype = float_dtype(rows)
        side = min(n_rows, width)
        # An eigendecomposition, or a QR, needs about five copies of its float64 matrix.
        workspace = 5 * 8 * side * (side if self.solver_ == "exact" else rank)
        require_memory(
            workspace + rank * width * dtype.itemsize,
            device,
            f"Finding {rank:,} principal axes of {n_rows:,} samples of {width:,} values",
            "Lower n_components and use solver='randomized'.",
        )
        seed = draw_seed(self.random_state) if self.solver_ == "randomized" else None
        found = decompose(rows, rank, self.normalize, seed, dtype, device, self.verbose)

        self.input_shape_, self.normalize_ = samples.shape[1:], bool(self.normalize)
        self.mean_, self.components_, self.explained_variance_, total_variance = found
        self.n_components_ = len(self.components_)
        self.regularization_ = float(
            max(1, width / n_rows) if self.regularization == "auto" else self.regularization
        )
        self.gains_, self.complement_gain_ = whitening_gains(
            self.explained_variance_, total_variance, width, self.regularization_
        )
        return self

    def transform(self, X: Any) -> np.ndarray:
        """Whiten the samples.

        Parameters
        ----------
        X : array-like of shape (n_samples, ...)

        Returns
        -------
        whitened : ndarray of the shape of X
        """
        check_is_fitted(self)
        samples = validate_samples(self, X, reset=False)
        if samples.ndim > 2:
            refuse_data_frames(self, "images")
        return self._apply(samples, inverse=False)

    def inverse_transform(self, X: Any) -> np.ndarray:
        """Undo `transform`. With `normalize=True`, samples come back centred and of length 1.

        Parameters
        ----------
        X : array-like of shape (n_samples, ...)

        Returns
        -------
        samples : ndarray of the shape of X
        """
        check_is_fitted(self)
        samples = check_array(from_containers(X), allow_nd=True, estimator=self, input_name="X")
        return self._apply(samples, inverse=True)

    def _choose_rank_and_solver(self, n_rows: int, width: int) -> tuple[int, str]:
        side = min(n_rows, width)
        if self.n_components == "auto":
            rank = side if side <= _LARGEST_EXACT_SIDE else _LOW_RANK
            rank = max(1, min(rank, _MOST_COMPONENT_VALUES // width))
        else:
            rank = min(side, int(self.n_components))
        if self.solver != "auto":
            return rank, self.solver
        return rank, "randomized" if side > max(_LARGEST_EXACT_SIDE, 4 * rank - 1) else "exact"

    def _apply(self, samples: np.ndarray, inverse: bool) -> np.ndarray:
        check_same_shape(self, samples.shape[1:], self.input_shape_)
        device = resolve_device(self.device)
        dtype = float_dtype(samples)
        require_memory(
            samples.size * dtype.itemsize,
            HOST,
            f"The result for {len(samples):,} samples of shape {self.input_shape_}",
            "Transform fewer samples at a time.",
        )
        whitening = Whitening(
            to_tensor(self.mean_, device, np.float64),
            to_tensor(self.components_, device, dtype),
            to_tensor(self.gains_, device, dtype),
            self.complement_gain_,
            self.normalize_,
        )
        apply = whitening.undo if inverse else whitening.apply
        rows = samples.reshape(len(samples), -1)
        result = np.empty(rows.shape, dtype)
        tiles = spans(len(rows), max(_FEWEST_ROWS_PER_TILE, TILE_VALUES // rows.shape[1]))
        with full_precision(device):
            for tile in progress(tiles, "Applying ZCA", self.verbose):
                mapped = apply(to_tensor(rows[tile], device, np.float64))
                if not mapped.isfinite().all():
                    raise ValueError(f"The result overflows {dtype}. Scale X as it was in fit.")
                result[tile] = to_numpy(mapped)
        return result.reshape(samples.shape)
