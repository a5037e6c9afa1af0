"""A fit at a glance, from its held-out predictions."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.special import ndtri
from sklearn.base import is_classifier
from sklearn.utils.validation import check_consistent_length

from .._sklearn.inputs import from_containers
from .._sklearn.parameters import check_choice
from ._display import Display, draw_image, images_of

_N_DOUBTFUL = 8
_MOST_NAMED_CLASSES, _MOST_COUNTED_CLASSES = 30, 12
_MOST_BINS, _ROWS_PER_BIN = 10, 20
_LONGEST_NAME = 16


@dataclass
class HeldOutDisplay(Display):
    """The held-out confusion matrix or residuals, the calibration, and the most doubtful images.

    A classifier's doubtful images are those whose label got the least probability, and a
    regressor's those with the largest errors. Wrong labels are usually among them. A volume is
    drawn as its maximum along the depth.

    Parameters
    ----------
    truth, predictions : ndarray of shape (n_held_out,)
        The targets, or numbers of `classes`.
    classes : list of str or None
        None for a regressor.
    calibration : ndarray of shape (2, n_points)
        The promised and the actual share: of right predictions, or of targets inside an interval.
    doubtful : ndarray of shape (n_images,)
        Rows of `X`, from the most doubtful on.
    images : ndarray of shape (n_images, channels, height, width)
    captions : list of str

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from sklearn_convkernel import ConvKernelClassifier
    >>> from sklearn_convkernel.plot import HeldOutDisplay
    >>> images, labels = load_digits().images[:150], load_digits().target[:150]
    >>> labels[20] = 7
    >>> model = ConvKernelClassifier(effort=0.1, random_state=0).fit(images, labels)
    >>> int(HeldOutDisplay.from_estimator(model, images, labels).doubtful[0])
    20
    """

    truth: np.ndarray
    predictions: np.ndarray
    classes: list[str] | None
    calibration: np.ndarray
    doubtful: np.ndarray
    images: np.ndarray
    captions: list[str]

    @classmethod
    def from_estimator(
        cls, estimator: Any, X: Any, y: Any, target: int | None = None, *, ax: Any = None
    ) -> Self:
        """Draw what the fit has found. Nothing is predicted again.

        Parameters
        ----------
        estimator : a fitted one-step or boosted estimator
        X, y : array-like
            The images and labels that it was fitted on, in the same order.
        target : int, default=None
            For a model of several targets or labels, the number of one.
        ax : matplotlib Axes, default=None
            Where to draw. By default, on a new figure.

        Returns
        -------
        display : HeldOutDisplay
        """
        check_consistent_length(X, y)
        if len(mask := estimator.held_out_mask_) != len(y):
            raise ValueError(f"Pass the {len(mask):,} images of fit, and not these {len(y):,}.")
        if not len(rows := np.flatnonzero(mask)):
            raise ValueError("No sample was held out. Fit on at least two of each class.")
        y, classes = np.asarray(from_containers(y)).reshape(len(mask), -1), None
        check_choice("target", target, (None, 0) if y.shape[1] == 1 else range(y.shape[1]))
        truth, column = y[rows, target or 0], target or 0
        if is_classifier(estimator):
            chances, classes = estimator.held_out_proba_[rows], estimator.classes_
            if y.shape[1] > 1:
                chances = np.column_stack([1 - chances[:, column], chances[:, column]])
                classes = np.arange(2)
            if not np.isin(truth, classes).all():
                raise ValueError(f"y must be that of fit, whose classes are {classes.tolist()}.")
            truth, predictions = classes.searchsorted(truth), chances.argmax(axis=1)
            calibration = _reliability(chances.max(axis=1), truth == predictions)
            doubts, classes = -chances[np.arange(len(rows)), truth], [*map(_short, classes)]
        else:
            outputs = estimator.held_out_predictions_[rows].reshape(len(rows), -1)
            predictions, bars = outputs[:, column], estimator._error_bars(outputs)[:, column]
            doubts = np.abs(predictions - truth)
            calibration = _coverage(doubts, bars)
        worst = np.argsort(-doubts, kind="stable")[:_N_DOUBTFUL]
        name = "{:.3g}".format if classes is None else classes.__getitem__
        captions = [
            f"row {rows[at]}\nlabel: {name(truth[at])}\nmodel: {name(predictions[at])}"
            for at in worst
        ]
        images = images_of(estimator, X)[rows[worst]]
        images = np.fmax.reduce(images, axis=2) if images.ndim == 5 else images
        return cls(truth, predictions, classes, calibration, rows[worst], images, captions).plot(ax)

    def _size(self) -> tuple[float, float]:
        return 11, 7.2

    def _draw(self, ax: Any) -> None:
        ax.set_axis_off()
        errors = ax.inset_axes((0.06, 0.48, 0.42, 0.52))
        (self._draw_residuals if self.classes is None else self._draw_confusion)(errors)
        self._draw_calibration(ax.inset_axes((0.6, 0.48, 0.38, 0.52)))
        self._draw_images(ax.inset_axes((0, 0.02, 1, 0.24)))

    def _draw_confusion(self, ax: Any) -> None:
        names = self.classes or []
        counts = np.zeros((len(names), len(names)), int)
        np.add.at(counts, (self.truth, self.predictions), 1)
        # By the share of each row, so that a rare class's recall shows.
        shares = counts / counts.sum(axis=1, keepdims=True).clip(min=1)
        ax.imshow(shares, "Blues", vmin=0, vmax=1)
        title = f"Accuracy of {counts.sum():,} held out: {counts.trace() / counts.sum():.1%}"
        ax.set(title=title, xlabel="predicted", ylabel="label (recall)")
        if len(names) <= _MOST_NAMED_CLASSES:
            recalls = zip(names, shares.diagonal(), counts.sum(axis=1), strict=True)
            rows = [f"{name} ({recall:.2f})" if seen else name for name, recall, seen in recalls]
            style: Any = {"parse_math": False, "size": "small"}
            turn = {"rotation": 30, "ha": "right"} if max(map(len, names)) > 3 else {}
            ax.set_xticks(range(len(names)), names, **style, **turn)
            ax.set_yticks(range(len(names)), rows, **style)
        for y, x in np.argwhere(counts) if len(names) <= _MOST_COUNTED_CLASSES else ():
            colour = "white" if shares[y, x] > 0.5 else "black"
            ax.text(x, y, counts[y, x], color=colour, ha="center", va="center", size="small")

    def _draw_residuals(self, ax: Any) -> None:
        residuals = self.truth - self.predictions
        ax.axhline(0, color="black", linestyle=":")
        ax.scatter(self.predictions, residuals, s=9, alpha=0.5)
        title = (
            f"Mean absolute error of {len(residuals):,} held out: {np.abs(residuals).mean():.3g}"
        )
        ax.set(title=title, xlabel="predicted", ylabel="target - predicted")

    def _draw_calibration(self, ax: Any) -> None:
        ax.plot([0, 1], [0, 1], ":", color="black")
        ax.plot(*self.calibration, "o-", clip_on=False)
        xlabel, ylabel = "probability of the predicted class", "share that is right"
        if self.classes is None:
            xlabel, ylabel = "level of the interval", "share of targets inside"
        ax.set(title="Calibration", xlabel=xlabel, ylabel=ylabel, xlim=(0, 1), ylim=(0, 1))

    def _draw_images(self, ax: Any) -> None:
        step, (height, width) = 1.05, self.images.shape[2:]
        for place, image in enumerate(self.images):
            draw_image(ax, image, (place * step, place * step + 1, 0, 1))
        places = np.arange(len(self.images)) * step + 0.5
        ax.set_xticks(places, self.captions, parse_math=False, size="small")
        ax.set(xlim=(0, places[-1] + 0.5), ylim=(0, 1), yticks=[], title="Most doubtful")
        ax.set_aspect(np.clip(height / width, 0.25, 1))
        ax.set_frame_on(False)


def _short(label: Any) -> str:
    return name if len(name := str(label)) <= _LONGEST_NAME else name[: _LONGEST_NAME - 1] + "…"


def _reliability(confidence: np.ndarray, is_right: np.ndarray) -> np.ndarray:
    n_bins = np.clip(len(confidence) // _ROWS_PER_BIN, 1, _MOST_BINS)
    bins = np.array_split(confidence.argsort(), n_bins)
    return np.array([(confidence[rows].mean(), is_right[rows].mean()) for rows in bins]).T


def _coverage(errors: np.ndarray, bars: np.ndarray) -> np.ndarray:
    levels = np.linspace(0.1, 0.9, 9)
    return np.stack([levels, (errors <= ndtri((1 + levels[:, None]) / 2) * bars).mean(axis=1)])
