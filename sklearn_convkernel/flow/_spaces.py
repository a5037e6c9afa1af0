"""The thesis's two algorithms, which differ in how they keep the model between rounds."""

from typing import Protocol

import numpy as np
import torch

from .._common.gram import add_lower_gram, mirror_lower
from ._feature_matrix import FeatureMatrix
from ._kernels import Kernel, check_gram, finite, multiply


class Space(Protocol):
    """Linear models of the training rows, as float64 coefficients (n_coefficients, outputs)."""

    n_coefficients: int

    def gram(self, rows: np.ndarray) -> torch.Tensor: ...

    def outputs(self, rows: np.ndarray, coefficients: torch.Tensor) -> torch.Tensor: ...

    def gram_and_outputs(
        self, rows: np.ndarray, coefficients: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]: ...

    def lift(self, rows: np.ndarray, alpha: torch.Tensor) -> torch.Tensor:
        """The coefficients of the dual model `alpha`, which is zero outside `rows`."""


class DualSpace:
    """A coefficient per training row. Needs only kernel values."""

    def __init__(self, kernel: Kernel, n_rows: int, check_batches: bool = False) -> None:
        self.kernel, self.n_coefficients, self.check_batches = kernel, n_rows, check_batches

    def gram(self, rows: np.ndarray) -> torch.Tensor:
        gram = self.kernel.gram(rows)
        if self.check_batches:
            check_gram(gram)
        return gram

    def outputs(self, rows: np.ndarray, coefficients: torch.Tensor) -> torch.Tensor:
        return multiply(self.kernel, rows, coefficients)

    def gram_and_outputs(
        self, rows: np.ndarray, coefficients: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return self.gram(rows), self.outputs(rows, coefficients)

    def lift(self, rows: np.ndarray, alpha: torch.Tensor) -> torch.Tensor:
        return alpha


class PrimalSpace:
    """A coefficient per feature. Needs no kernel values between different batches."""

    def __init__(self, features: FeatureMatrix) -> None:
        self.features, self.n_coefficients = features, features.n_columns

    def gram(self, rows: np.ndarray) -> torch.Tensor:
        nothing = torch.zeros(
            self.n_coefficients, 0, dtype=torch.float64, device=self.features.device
        )
        return self.gram_and_outputs(rows, nothing)[0]

    def outputs(self, rows: np.ndarray, coefficients: torch.Tensor) -> torch.Tensor:
        return self.features.multiply(rows, coefficients)

    def gram_and_outputs(
        self, rows: np.ndarray, coefficients: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Both from one pass, since the features may have to be computed for it."""
        gram = self.features.zeros(len(rows), len(rows))
        outputs = coefficients.new_zeros(len(rows), coefficients.shape[1])
        for columns, block in self.features.blocks(rows):
            add_lower_gram(gram, block)
            outputs.addmm_(block.double(), coefficients[columns])
        mirror_lower(gram)
        return finite(gram), outputs

    def lift(self, rows: np.ndarray, alpha: torch.Tensor) -> torch.Tensor:
        coefficients = alpha.new_zeros(self.n_coefficients, alpha.shape[1])
        return self.features.multiply_transposed(rows, alpha[rows], out=coefficients)
