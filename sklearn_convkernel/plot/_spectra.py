"""Figures of convolution spectra and of a model's norms."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ..layers import ModelReport, row_label
from ..spectrum._analyzer import ConvSpectrumAnalyzer
from ..spectrum._projector import SpectralNormProjector
from ._display import Display

# The label and the colour of each of the analyzer's methods.
_METHODS = {
    "exact": ("true operator", "black"),
    "circulant": ("circulant", "C0"),
    "optimal_circulant": ("optimal circulant", "C1"),
}
_MOST_MARKERS = 64


@dataclass
class SpectraDisplay(Display):
    """The true spectrum of a filter, under those of its two circulants.

    Parameters
    ----------
    spectra : dict of ndarray of shape (n_values,)
        The singular values by each of the analyzer's methods.

    Examples
    --------
    >>> from sklearn_convkernel.plot import SpectraDisplay
    >>> list(SpectraDisplay.from_filter([[[1, 2, 3]]], input_size=(16,)).spectra)
    ['exact', 'circulant', 'optimal_circulant']
    """

    spectra: dict[str, np.ndarray]

    @classmethod
    def from_filter(cls, layer: Any, input_size: Any, *, ax: Any = None, **settings: Any) -> Self:
        """Draw one layer or filter bank.

        Parameters
        ----------
        layer : torch layer, or weights of shape (c_out, c_in, ...)
        input_size : int or tuple of int
            The sides of its input.
        ax : matplotlib Axes, default=None
            Where to draw. By default, on a new figure.
        **settings
            Further parameters of `ConvSpectrumAnalyzer`, such as `stride`.

        Returns
        -------
        display : SpectraDisplay
        """
        analyzers = _analyze(layer, input_size, settings)
        return cls({name: a.singular_values_[0] for name, a in analyzers.items()}).plot(ax)

    def _draw(self, ax: Any) -> None:
        for method, values in self.spectra.items():
            label, colour = _METHODS[method]
            marker = "." if len(values) <= _MOST_MARKERS else None
            ax.plot(np.arange(len(values)) + 1, values, marker=marker, color=colour, label=label)
        ax.set(xlabel="Rank", ylabel="Singular value", ylim=(0, None))
        ax.locator_params(axis="x", integer=True)
        ax.legend()


@dataclass
class SpectrumErrorDisplay(Display):
    """The relative error of the circulants' spectra, and its two bounds, against the input size.

    Parameters
    ----------
    sides : ndarray of shape (n_sizes,)
        The longest side of each input size.
    errors, bounds, filter_free_bounds : dict of ndarray of shape (n_sizes,)
        For each of the two circulants.
    zeroed_errors : ndarray of shape (n_sizes,)
        The errors of the circulant once its values are set to zero wherever the true one is
        nearer to zero than to it, at the end of the spectrum.

    Examples
    --------
    >>> from sklearn_convkernel.plot import SpectrumErrorDisplay
    >>> display = SpectrumErrorDisplay.from_filter([[[1, 2]]], [(8,), (16,), (32,)])
    >>> display.bounds["circulant"].round(2)
    array([0.33, 0.23, 0.16])
    """

    sides: np.ndarray
    errors: dict[str, np.ndarray]
    bounds: dict[str, np.ndarray]
    filter_free_bounds: dict[str, np.ndarray]
    zeroed_errors: np.ndarray

    @classmethod
    def from_filter(
        cls, layer: Any, input_sizes: Iterable[Any], *, ax: Any = None, **settings: Any
    ) -> Self:
        """Draw one layer or filter bank. Each size takes a dense SVD, so keep them small.

        Parameters
        ----------
        layer : torch layer, or weights of shape (c_out, c_in, ...)
        input_sizes : list of int or of tuples
        ax : matplotlib Axes, default=None
            Where to draw. By default, on a new figure.
        **settings
            Further parameters of `ConvSpectrumAnalyzer`, such as `stride`.

        Returns
        -------
        display : SpectrumErrorDisplay
        """
        sizes = list(input_sizes)
        runs = [_analyze(layer, size, settings) for size in sizes]

        def per_size(measure: Any) -> dict[str, np.ndarray]:
            circulants = [method for method in _METHODS if method != "exact"]
            return {
                m: np.array([measure(run[m], run["exact"]) for run in runs]) for m in circulants
            }

        return cls(
            np.array([np.max(size) for size in sizes]),
            per_size(lambda circulant, exact: _error(circulant, exact, zeroed=False)),
            per_size(lambda circulant, exact: circulant.error_bound_[0]),
            per_size(lambda circulant, exact: circulant.filter_free_error_bound_),
            np.array([_error(run["circulant"], run["exact"], zeroed=True) for run in runs]),
        ).plot(ax)

    def _draw(self, ax: Any) -> None:
        for method, errors in self.errors.items():
            label, colour = _METHODS[method]
            ax.plot(self.sides, errors, ".-", color=colour, label=label)
            ax.plot(self.sides, self.bounds[method], "--", color=colour)
            ax.plot(self.sides, self.filter_free_bounds[method], ":", color=colour)
        ax.plot(self.sides, self.zeroed_errors, "x-", color="C3", label="circulant, tail set to 0")
        for bounds, style, label in (
            (self.bounds, "--", "the filter's bound"),
            (self.filter_free_bounds, ":", "filter-free bound"),
        ):
            if np.isfinite(list(bounds.values())).any():
                ax.plot([], style, color="grey", label=label)
        ax.set(xlabel="Input side", ylabel="Relative error of the spectrum", xscale="log")
        ax.set_yscale("log" if any(errors.any() for errors in self.errors.values()) else "linear")
        ax.set_xticks(self.sides, labels=self.sides)
        ax.set_xticks([], minor=True)
        ax.legend(fontsize="small")


@dataclass
class ConvergenceDisplay(Display):
    """How fast each method of `SpectralNormProjector` brings a filter's norm down to the cap.

    Parameters
    ----------
    max_norm : float
        The cap.
    histories : dict of ndarray of shape (n_steps + 1,)
        For each method, the norm at the start and after each step.
    relative_distances : dict of float
        For each method, the share by which the weights moved.

    Examples
    --------
    >>> from sklearn_convkernel.plot import ConvergenceDisplay
    >>> display = ConvergenceDisplay.from_filter([[[1, 2, 3]]], max_norm=3, input_size=(8,))
    >>> len(display.histories["extrapolated"]) < len(display.histories["alternating"])
    True
    """

    max_norm: float
    histories: dict[str, np.ndarray]
    relative_distances: dict[str, float]

    @classmethod
    def from_filter(
        cls,
        layer: Any,
        max_norm: float,
        *,
        methods: Iterable[str] = ("alternating", "extrapolated"),
        ax: Any = None,
        **settings: Any,
    ) -> Self:
        """Draw one layer or filter bank.

        Parameters
        ----------
        layer : torch layer, or weights of shape (c_out, c_in, ...)
        max_norm : float
            The cap.
        methods : list of str, default=("alternating", "extrapolated")
        ax : matplotlib Axes, default=None
            Where to draw. By default, on a new figure.
        **settings
            Further parameters of `SpectralNormProjector`, such as `stride`.

        Returns
        -------
        display : ConvergenceDisplay
        """
        fits = {
            m: SpectralNormProjector(max_norm, method=m, **settings).fit(layer) for m in methods
        }
        for fit in fits.values():
            _require_one(fit.norm_history_)
        return cls(
            max_norm,
            {method: fit.norm_history_[0] for method, fit in fits.items()},
            {method: fit.relative_distance_[0] for method, fit in fits.items()},
        ).plot(ax)

    def _draw(self, ax: Any) -> None:
        for method, history in self.histories.items():
            label = f"{method}: weights moved {self.relative_distances[method]:.1%}"
            # "nearest" begins as "extrapolated" does, and must not hide it.
            on_top = 2 + 1 / len(history)
            ax.plot(100 * (history / self.max_norm - 1), ".-", label=label, zorder=on_top)
        ax.axhline(0, color="grey", linewidth=0.8)
        ax.set_yscale("symlog", linthresh=0.1, linscale=0.4)
        ax.yaxis.set_major_formatter("{x:g}")
        ax.set(xlabel="Step", ylabel="Norm over the cap, %")
        ax.locator_params(axis="x", integer=True)
        ax.legend()


@dataclass
class ModelNormsDisplay(Display):
    """The norm of each layer of a model, with its certified interval.

    Parameters
    ----------
    report : ModelReport
        What `analyze_model` found.

    Examples
    --------
    >>> import torch
    >>> from sklearn_convkernel import analyze_model
    >>> from sklearn_convkernel.plot import ModelNormsDisplay
    >>> report = analyze_model(torch.nn.Conv2d(3, 8, 3), torch.zeros(1, 3, 8, 8))
    >>> ModelNormsDisplay.from_report(report).ax_.get_xlabel()
    'Spectral norm'
    """

    report: ModelReport

    @classmethod
    def from_report(cls, report: ModelReport, *, ax: Any = None) -> Self:
        """Draw what `analyze_model` found.

        Parameters
        ----------
        report : ModelReport
        ax : matplotlib Axes, default=None
            Where to draw. By default, on a new figure.

        Returns
        -------
        display : ModelNormsDisplay
        """
        return cls(report).plot(ax)

    def _size(self) -> tuple[float, float]:
        return 7, 1.4 + 0.24 * len(self.report)

    def _draw(self, ax: Any) -> None:
        rows, places = self.report.rows, np.arange(len(self.report))
        kind = "certified" if self.report.failure_probability is None else "probabilistic"
        uppers = [row.upper for row in rows]
        if self.report.has_norms:
            norms = np.array([row.spectral_norm for row in rows])
            gaps = abs(np.array([[row.lower for row in rows], uppers]) - norms)
            label = f"true norm, with its {kind} interval"
            ax.errorbar(norms, places, xerr=gaps, fmt="o", markersize=4, capsize=3, label=label)
            reshaped = [row.reshaped_norm for row in rows]
            ax.plot(reshaped, places, "x", color="C1", label="norm of the reshaped weight")
        else:
            ax.plot(uppers, places, "<", label=f"{kind} upper bound")
        ax.set_yticks(places, list(map(row_label, rows)), parse_math=False)
        ax.set(xlabel="Spectral norm", xlim=(0, None), ylim=(len(rows) - 0.4, -0.6))
        ax.grid(alpha=0.3)
        ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, fontsize="small")


@dataclass
class SingularVectorsDisplay(Display):
    """The images that a two-dimensional convolution stretches most, side by side.

    Three channels are drawn as colours. Of any other number, the strongest mixture is drawn.

    Parameters
    ----------
    vectors : ndarray of shape (n_vectors, c_in, height, width)
        The top right singular vectors.
    values : ndarray of shape (n_vectors,)
        Their singular values.

    Examples
    --------
    >>> import torch
    >>> from sklearn_convkernel.plot import SingularVectorsDisplay
    >>> SingularVectorsDisplay.from_filter(torch.nn.Conv2d(3, 8, 3), 12).vectors.shape
    (4, 3, 12, 12)
    """

    vectors: np.ndarray
    values: np.ndarray

    @classmethod
    def from_filter(
        cls, layer: Any, input_size: Any, *, n_vectors: int = 4, ax: Any = None, **settings: Any
    ) -> Self:
        """Draw one layer or filter bank.

        Parameters
        ----------
        layer : torch layer, or weights of shape (c_out, c_in, height, width)
        input_size : int or tuple of int
            The sides of its input.
        n_vectors : int, default=4
            How many images.
        ax : matplotlib Axes, default=None
            Where to draw. By default, on a new figure.
        **settings
            Further parameters of `ConvSpectrumAnalyzer`, such as `stride`.

        Returns
        -------
        display : SingularVectorsDisplay
        """
        quick: dict[str, Any] = {"method": "circulant", "n_values": 1}
        analyzer = ConvSpectrumAnalyzer(input_size, **quick | settings).fit(layer)
        _require_one(analyzer.filters_)
        if len(analyzer.filter_shape_) != 4:
            raise ValueError(
                "This figure is for two-dimensional convolutions. For other layers, plot "
                "ConvSpectrumAnalyzer's singular_vectors()."
            )
        [vectors], [outputs] = analyzer.singular_vectors(n_vectors)
        return cls(vectors, np.linalg.norm(outputs.reshape(n_vectors, -1), axis=1)).plot(ax)

    def _size(self) -> tuple[float, float]:
        return 0.3 + 2.2 * len(self.vectors), 2.8

    def _draw(self, ax: Any) -> None:
        n_vectors, channels, height, width = self.vectors.shape
        step = 1.06 * width
        for place, vector in enumerate(self.vectors):
            pixels = vector.reshape(channels, -1).T
            if channels != 3:
                pixels = np.linalg.svd(pixels, full_matrices=False).U[:, 0]
            image = 0.5 + pixels.reshape(height, width, *pixels.shape[1:]) / (2 * abs(pixels).max())
            extent = place * step, place * step + width, 0, height
            ax.imshow(image, "RdBu_r", vmin=0, vmax=1, extent=extent, interpolation="nearest")
        ax.set_xticks(np.arange(n_vectors) * step + width / 2, [f"{v:#.5g}" for v in self.values])
        ax.set(xlim=(0, (n_vectors - 1) * step + width), yticks=[], xlabel="Singular value")
        ax.set_frame_on(False)


def _analyze(layer: Any, size: Any, settings: dict[str, Any]) -> dict[str, ConvSpectrumAnalyzer]:
    analyzers = {m: ConvSpectrumAnalyzer(size, method=m, **settings) for m in _METHODS}
    try:
        for analyzer in analyzers.values():
            analyzer.fit(layer)
    except MemoryError as error:
        raise MemoryError(
            f"This figure needs the exact spectrum, and at input size {size} that does not fit in "
            "memory. Use a smaller size, or plot ConvSpectrumAnalyzer's singular_values_."
        ) from error
    _require_one(analyzers["exact"].singular_values_)
    return analyzers


def _require_one(per_filter: np.ndarray) -> None:
    if len(per_filter) != 1:
        raise ValueError(f"A figure shows one filter bank; got a stack of {len(per_filter)}.")


def _error(circulant: ConvSpectrumAnalyzer, exact: ConvSpectrumAnalyzer, zeroed: bool) -> float:
    spectra = circulant.singular_values_[0], exact.singular_values_[0]
    length = max(map(len, spectra))
    values, truth = (np.pad(spectrum, (0, length - len(spectrum))) for spectrum in spectra)
    if zeroed:
        values[np.logical_and.accumulate((truth < values / 2)[::-1])[::-1]] = 0
    return float(np.linalg.norm(values - truth) / (np.linalg.norm(truth) or 1))
