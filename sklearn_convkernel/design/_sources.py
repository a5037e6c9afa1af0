"""Where features come from: the public protocol, and the adapter that a fit reads."""

import inspect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self, runtime_checkable

import numpy as np
import torch

from .._pixels.channels_mixin import trusted_pixels
from .._runtime.device import Values
from .._runtime.lazy import Samples
from .._runtime.memory import HOST
from .._runtime.precision import callers_precision
from .._sklearn.inputs import from_containers
from .._sklearn.steps import TRANSFORMS, Step


@runtime_checkable
class FeatureSource(Protocol):
    """What a boosted estimator needs of `features=` to read them a block of columns at a time.

    Any class with these two methods will do; it need not inherit from anything. The estimator fits
    a copy of it. The matrix of features then need never exist as a whole.

    Notes
    -----
    A source may have further members, which a subclass that changes its features must state anew:

    - a parameter `device` of `iter_blocks`, the name of the device on which tensors are wanted;
    - `to_torch()`, a module from float samples to all the features, for the model's `to_torch` and
      `explain`. If it has a parameter `exportable`, `explain` passes False;
    - `for_shape(shape)`, the same source for crops (channels, height, width) from `augment`;
    - `learns_from_labels`, which saves the second fit, on shuffled labels, that finds this out;
    - `reads_in_parts = True`, to get `X` as it is and not to be written to: of any dtype, and
      perhaps computed only as `np.asarray(X[rows])` reads it;
    - `is_standardized = True`, if float32 features of like variances may be rounded to int8.

    Examples
    --------
    >>> from sklearn_convkernel import FeatureSource, MyrtleRandomFeatures
    >>> isinstance(MyrtleRandomFeatures(), FeatureSource)
    True
    """

    def fit(self, X: np.ndarray, y: np.ndarray) -> Any:
        """Learn or draw whatever the features depend on.

        Parameters
        ----------
        X : ndarray of shape (n_samples, ...)
            The training samples as floats, after `preprocess`.
        y : ndarray
            The labels or the targets.
        """

    def iter_blocks(self, X: np.ndarray) -> Iterable[Any]:
        """Yield the features from left to right. A sample's must be the same in every call.

        Parameters
        ----------
        X : ndarray of shape (n_samples, ...)
            A float copy of some samples.

        Yields
        ------
        block : array or tensor of shape (n_samples, n_columns)
            With a kernel other than "linear", the blocks' widths must not depend on `X`.
        """


@dataclass(frozen=True)
class Source(Step):
    """A fitted `features=` step: a `FeatureSource`, or a transformer, which gives one block.

    It `trusts_pixels` whose unit an earlier step has checked.
    """

    trusts_pixels: bool = False

    @property
    def streams(self) -> bool:
        return bool(self.offers("iter_blocks", *TRANSFORMS))

    def transform(self, X: Samples) -> np.ndarray:
        with trusted_pixels(self.trusts_pixels):
            return super().transform(X)

    def blocks(self, samples: Samples, device: torch.device) -> Iterator[Values]:
        if not self.streams:
            yield self.transform(samples).reshape(len(samples), -1)
            return
        with callers_precision(), trusted_pixels(self.trusts_pixels):
            method = self.configured().iter_blocks
            blocks = iter(method(self.input(samples), **_accepted(method, device=str(device))))
        are_new = self.offers("_yields_new_blocks", *TRANSFORMS)
        while True:
            with callers_precision(), trusted_pixels(self.trusts_pixels):
                if (block := next(blocks, None)) is None:
                    return
            # A tensor stays where it is. What is not finite in it shows in the kernel.
            block = block.detach() if isinstance(block, torch.Tensor) else self.checked(block)
            if block.ndim != 2 or len(block) != len(samples):
                raise ValueError(
                    f"iter_blocks must yield blocks of shape ({len(samples)}, n_columns), with a "
                    f"row for each sample; got {tuple(block.shape)}."
                )
            # The user's source may write the next block over this one.
            if not are_new:
                block = block.clone() if isinstance(block, torch.Tensor) else block.copy()
            yield block

    def whole(self, samples: Samples) -> np.ndarray:
        """All the features at once, in their own shape, as a kernel function takes them."""
        if hasattr(self.transformer, "transform"):
            return self.transform(samples)
        return np.hstack([*map(from_containers, self.blocks(samples, HOST))])

    def for_shape(self, shape: tuple[int, ...]) -> Self:
        return replace(self, transformer=self.transformer.for_shape(shape))

    def to_torch(self, exportable: bool) -> torch.nn.Module | None:
        method = self.offers("to_torch", *TRANSFORMS) and self.configured().to_torch
        return method and method(**_accepted(method, exportable=exportable))


def _accepted(method: Any, **options: Any) -> dict[str, Any]:
    return {
        name: at for name, at in options.items() if name in inspect.signature(method).parameters
    }
