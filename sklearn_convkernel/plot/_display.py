"""What the displays share."""

from typing import Any, Self

import numpy as np

from .._runtime.extras import import_extra
from .._sklearn.inputs import from_containers


class Display:
    def plot(self, ax: Any = None) -> Self:
        """Draw the figure again.

        Parameters
        ----------
        ax : matplotlib Axes, default=None
            Where to draw. By default, on a new figure.
        """
        if ax is None:
            pyplot = import_extra("matplotlib.pyplot", "plot")
            _, ax = pyplot.subplots(figsize=self._size(), layout="constrained")
        self._draw(ax)
        self.ax_, self.figure_ = ax, ax.figure
        return self

    def _size(self) -> tuple[float, float]:
        return 6.4, 4.4

    def _draw(self, ax: Any) -> None:
        raise NotImplementedError


def images_of(estimator: Any, X: Any) -> np.ndarray:
    """As (n, channels, *sides), by the axes that the estimator reads."""
    samples = np.asarray(from_containers(X)).reshape(-1, *estimator.input_shape_)
    return estimator._members()[0][1].design.axes(samples).planes(samples)


def draw_image(ax: Any, image: np.ndarray, extent: tuple[float, ...]) -> None:
    """Three channels are drawn as colours, and any other number as their mean."""
    pixels = np.moveaxis(image, 0, -1) if len(image) == 3 else image.mean(axis=0)
    known = pixels[~np.isnan(pixels)]
    low, high = np.percentile(known, [0.1, 99.9]) if known.size else (0, 1)
    pixels = np.nan_to_num((pixels - low) / (high - low or 1), nan=0.5).clip(0, 1)
    ax.imshow(pixels, "gray", vmin=0, vmax=1, extent=extent)
