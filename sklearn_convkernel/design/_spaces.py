"""The thesis's two algorithms, which differ in how they keep the model between rounds."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Protocol

import numpy as np
import torch

from .._runtime.device import to_tensor
from .._runtime.products import add_lower_gram, finite, mirror_lower
from ._augment import Augmenter
from ._feature_matrix import FeatureMatrix, float64_bands
from ._kernels import Kernel, NamedKernel, check_gram, multiply

# A batch's Gram matrix, its outputs, and the map from its dual coefficients to the space's.
Visit = tuple[torch.Tensor, torch.Tensor, Callable[[torch.Tensor], torch.Tensor]]


class Space(Protocol):
    """Linear models of the training rows, as float64 coefficients (n_coefficients, outputs)."""

    # Part of the names of checkpoint files, so it must never change.
    checkpoint_name: ClassVar[str]

    @property
    def n_coefficients(self) -> int: ...

    def gram(self, rows: np.ndarray) -> torch.Tensor: ...

    def outputs(self, rows: np.ndarray, coefficients: torch.Tensor) -> torch.Tensor: ...

    def lift(self, rows: np.ndarray, alpha: torch.Tensor) -> torch.Tensor:
        """The space's coefficients for dual coefficients of some rows."""

    def visit(self, rows: np.ndarray, coefficients: torch.Tensor, round_index: int) -> Visit: ...


class DualSpace:
    """A coefficient per training row. Needs only kernel values."""

    checkpoint_name: ClassVar[str] = "DualSpace"

    def __init__(self, kernel: Kernel, n_rows: int, check_batches: bool = False) -> None:
        self.kernel, self.n_coefficients, self.check_batches = kernel, n_rows, check_batches

    def gram(self, rows: np.ndarray) -> torch.Tensor:
        gram = self.kernel.gram(rows)
        if self.check_batches:
            check_gram(gram)
        return gram

    def outputs(self, rows: np.ndarray, coefficients: torch.Tensor) -> torch.Tensor:
        return multiply(self.kernel, rows, coefficients)

    def lift(self, rows: np.ndarray, alpha: torch.Tensor) -> torch.Tensor:
        lifted = alpha.new_zeros(self.n_coefficients, alpha.shape[1])
        lifted[rows] = alpha
        return lifted

    def visit(self, rows: np.ndarray, coefficients: torch.Tensor, round_index: int) -> Visit:
        return self.gram(rows), self.outputs(rows, coefficients), partial(self.lift, rows)


@dataclass(frozen=True)
class PrimalSpace:
    """A coefficient per feature. Needs no kernel values between different batches.

    Its outputs include those of the coefficients `base`, from an earlier fit.
    """

    checkpoint_name: ClassVar[str] = "PrimalSpace"

    features: FeatureMatrix
    augment: Augmenter | None = None
    keeps_batch: bool = False
    has_few_columns: bool = False
    base: np.ndarray | None = None

    @property
    def n_coefficients(self) -> int:
        return self.features.n_columns

    def gram(self, rows: np.ndarray) -> torch.Tensor:
        return NamedKernel("linear", self.features, self.features).gram(rows)

    def outputs(self, rows: np.ndarray, coefficients: torch.Tensor) -> torch.Tensor:
        return self.features.multiply(rows, self.with_base(coefficients))

    def lift(self, rows: np.ndarray, alpha: torch.Tensor) -> torch.Tensor:
        lifted = alpha.new_zeros(self.n_coefficients, alpha.shape[1])
        return self.features.penalised(self.features.multiply_transposed(rows, alpha, out=lifted))

    def visit(self, rows: np.ndarray, coefficients: torch.Tensor, round_index: int) -> Visit:
        features = self.features
        if features.is_computed or self.augment is not None:
            features, rows = self._batch_features(rows, round_index), np.arange(len(rows))
        lift = partial(PrimalSpace(features).lift, rows)
        return *_gram_and_outputs(features, rows, self.with_base(coefficients)), lift

    def with_base(self, coefficients: torch.Tensor) -> torch.Tensor:
        if self.base is None:
            return coefficients
        return coefficients + to_tensor(self.base, self.features.device, np.float64)

    def _batch_features(self, rows: np.ndarray, round_index: int) -> FeatureMatrix:
        features = self.features.of(self.features.samples[rows])
        if self.augment is not None:
            # Drawn once and kept, since a transform may have a generator that we cannot seed.
            images = self.augment(np.asarray(features.samples), rows, round_index)
            features = features.of(images)
            if features.source and self.augment.may_crop:
                features = replace(features, source=features.source.for_shape(images.shape[1:]))
        return features.keep(features.device) if features.source and self.keeps_batch else features


def _gram_and_outputs(
    features: FeatureMatrix, rows: np.ndarray, coefficients: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Both from one pass, since the features may have to be computed for it."""
    gram = features.zeros(len(rows), len(rows))
    outputs = coefficients.new_zeros(len(rows), coefficients.shape[1])
    for columns, block in features.signed_blocks(rows):
        add_lower_gram(gram, block, 1 if columns else -1)
        for band, values in float64_bands(block) if columns else ():
            outputs[band].addmm_(values, coefficients[columns])
    mirror_lower(gram)
    return finite(gram), outputs
