"""Images beside what `explain` gives for them."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ._display import Display, draw_image, images_of

_MOST_HEAT_MAPS = 16


@dataclass
class HeatMapDisplay(Display):
    """Images above their heat maps. Red speaks for the class or raises the target; blue, against.

    Each image and each map is scaled on its own. Three channels are drawn as colours, and any other
    number as their mean. Of a volume, the slice with the hottest voxel is drawn.

    Parameters
    ----------
    images : ndarray of shape (n_images, channels, height, width)
    maps : ndarray of shape (n_images, height, width)
        What `explain` gives.
    titles : list of str
        What each map explains.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from sklearn_convkernel import ConvKernelClassifier
    >>> from sklearn_convkernel.plot import HeatMapDisplay
    >>> images, labels = load_digits().images[:100], load_digits().target[:100]
    >>> model = ConvKernelClassifier(effort=0.1).fit(images, labels)
    >>> HeatMapDisplay.from_estimator(model, images[:3]).titles
    ['0', '1', '2']
    """

    images: np.ndarray
    maps: np.ndarray
    titles: list[str]

    @classmethod
    def from_estimator(cls, estimator: Any, X: Any, target: Any = None, *, ax: Any = None) -> Self:
        """Explain a few images, and draw them.

        Parameters
        ----------
        estimator : a fitted one-step or boosted estimator
        X : array-like of shape (n_images, ...)
            At most 16 images.
        target : label, array-like of shape (n_images,) or int, default=None
            As in `explain`. A model of several targets or labels needs the number of one.
        ax : matplotlib Axes, default=None
            Where to draw. By default, on a new figure.

        Returns
        -------
        display : HeatMapDisplay
        """
        if len(X) > _MOST_HEAT_MAPS:
            raise ValueError(f"A figure shows at most {_MOST_HEAT_MAPS} images; pass X[:8], say.")
        maps, predictions = estimator.explain(X, target), estimator.predict(X)
        if maps.ndim == (images := images_of(estimator, X)).ndim:
            raise ValueError(f"The model has {maps.shape[1]} outputs. Set target to one's number.")
        if predictions.ndim > 1:
            predictions = predictions[:, target or 0]
        elif target is not None and hasattr(estimator, "classes_"):
            predictions = np.broadcast_to(target, len(maps))
        titles = [f"{at:.3g}" if isinstance(at, float) else str(at) for at in predictions.tolist()]
        if images.ndim == 5:
            rows, hottest = np.arange(len(maps)), np.abs(maps).max(axis=(2, 3)).argmax(axis=1)
            images, maps = images[rows, :, hottest], maps[rows, hottest]
            titles = [f"{title}\nslice {at}" for title, at in zip(titles, hottest, strict=True)]
        return cls(images, maps, titles).plot(ax)

    def _size(self) -> tuple[float, float]:
        return 0.3 + 1.7 * len(self.maps), 3.9

    def _draw(self, ax: Any) -> None:
        step, (height, width) = 1.05, self.maps.shape[1:]
        for place, (image, heat) in enumerate(zip(self.images, self.maps, strict=True)):
            sides, top = (place * step, place * step + 1), np.abs(heat).max() or 1
            draw_image(ax, image, (*sides, step, step + 1))
            ax.imshow(heat, "RdBu_r", vmin=-top, vmax=top, extent=(*sides, 0, 1))
        # A label may hold a dollar sign, which must not start a formula.
        ax.set_xticks(np.arange(len(self.maps)) * step + 0.5, self.titles, parse_math=False)
        ax.set(xlim=(0, (len(self.maps) - 1) * step + 1), ylim=(0, step + 1), yticks=[])
        # A long signal would be a sliver.
        ax.set_aspect(np.clip(height / width, 0.25, 4))
        ax.set_frame_on(False)
