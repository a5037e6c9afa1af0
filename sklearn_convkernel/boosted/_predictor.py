"""A fitted boosted model, apart from how it was fitted."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from .._pixels.channels_mixin import trusted_pixels
from .._runtime.device import to_numpy, to_tensor
from .._runtime.lazy import Samples
from .._runtime.memory import CACHE_VALUES, HOST, fits_with_room, spans
from .._runtime.precision import full_precision
from .._sklearn.formats import Cache
from ..design._design import Design
from ..design._feature_matrix import FeatureMatrix
from ..design._kernels import Kernel, StoredKernel, multiply
from ..novelty._region import Distance
from ..novelty._sketch import Sketch
from ..nuisances._penalty import from_pairs
from ._uncertainty import widening

LAST_ROUND = slice(-1, None)
_CHUNK_BYTES = 2**28
_SKETCHES_AT_ONCE = 2**14
_FARTHEST = 1e6


@dataclass(frozen=True)
class Predictor:
    """`path` is (features or training samples, rounds, outputs).

    A dual model has its preprocessed `training` samples, whose features `cache` holds.
    `usual_features` say where the training features lie, for error bars, and `region` for novelty.
    """

    design: Design
    is_primal: bool
    path: np.ndarray
    intercepts: np.ndarray
    training: Any
    usual_features: dict[str, Any] | None
    cache: Cache
    region: dict[str, Any] | None = None

    def outputs(self, samples: np.ndarray, rounds: slice = LAST_ROUND) -> np.ndarray:
        """In float64, of shape (samples, rounds, outputs)."""
        samples = self.design.preprocessed(samples)
        inputs = samples if self.design.has_user_kernel else self.features(samples)
        return self.outputs_of(inputs, rounds)

    def outputs_and_distances(
        self, samples: np.ndarray, rounds: slice = LAST_ROUND
    ) -> tuple[np.ndarray, np.ndarray]:
        """With each sample's distance from the `region`, from one pass of the features."""
        if self.region is None:
            return self.outputs(samples, rounds), np.zeros(len(samples))
        samples = self.design.preprocessed(samples)
        chunks = [samples[rows] for rows in spans(len(samples), _SKETCHES_AT_ONCE)]
        if self.design.has_user_kernel:
            sketches = (Sketch(self.design.as_features(at)).of(np.arange(len(at))) for at in chunks)
            return self.outputs_of(samples, rounds), np.hstack([*map(self._distances, sketches)])
        outputs, distances = zip(
            *(self._measure(self.features(at), rounds) for at in chunks), strict=True
        )
        return np.concatenate(outputs), np.concatenate(distances)

    def outputs_and_widening(self, samples: np.ndarray) -> tuple[np.ndarray, ...]:
        """Those two, and each sample's factor on the error bars."""
        if self.usual_features is None:
            return *self.outputs_and_distances(samples), np.ones(len(samples))
        features, parts = self.features(self.design.preprocessed(samples)), []
        for rows in spans(len(samples), _CHUNK_BYTES // (features.n_columns * features.itemsize)):
            with full_precision(features.device):
                chunk = features.of(features.samples[rows]).keep(features.device)
            parts.append((*self._measure(chunk, LAST_ROUND), widening(chunk, self.usual_features)))
        return tuple(map(np.concatenate, zip(*parts, strict=True)))

    def outputs_of(self, inputs: Any, rounds: slice = LAST_ROUND) -> np.ndarray:
        """The same from a `FeatureMatrix` or, with a user's kernel, from preprocessed samples."""
        design, device, rows = self.design, self.design.device, np.arange(len(inputs))
        with full_precision(device):
            path = self.coefficients(rounds)
            flat = to_tensor(path.reshape(len(path), -1), device, path.dtype)
            if design.kernel == "linear":
                product = inputs.multiply(rows, flat)
            else:
                product = multiply(self.kernel(inputs), rows, flat, design.settings["verbose"])
        return to_numpy(product).reshape(len(rows), *path.shape[1:]) + self.intercepts[rounds]

    def features(self, samples: Samples) -> FeatureMatrix:
        """Of preprocessed samples, for a kernel with a name."""
        design = self.design
        if design.kernel != "linear":
            return self.training_features().of(samples)
        n_columns, verbose = len(self.coefficients()), design.settings["verbose"]
        # For a few samples, the calls on each block take longer than its arithmetic.
        joins = len(samples) * n_columns <= CACHE_VALUES
        return FeatureMatrix(samples, design.source, n_columns, design.device, verbose, joins=joins)

    def coefficients(self, rounds: slice = LAST_ROUND) -> np.ndarray:
        """Primal for the linear kernel, whatever the solver, and otherwise dual."""
        if self.is_primal or self.design.kernel != "linear":
            return self.path[:, rounds]
        if rounds == LAST_ROUND and "coefficients" in self.cache:
            return self.cache["coefficients"]
        features = self.design.training_features(self.training, bool(self.intercepts.any()))
        with full_precision(features.device), trusted_pixels():
            coefficients = from_pairs(features, self.design.pairs).primal(self.path[:, rounds])
        if rounds == LAST_ROUND:
            self.cache["coefficients"] = coefficients
        return coefficients

    def kernel(self, inputs: Any) -> Kernel:
        """Between what `outputs_of` takes and the training samples."""
        design = self.design
        if not design.has_user_kernel:
            return design.named_kernel(inputs, self.training_features())
        if design.kernel == "precomputed":
            return StoredKernel(inputs, design.device)
        if "training" not in self.cache:
            self.cache["training"] = design.kernel_input(self.training)
        return design.function_kernel(design.kernel_input(inputs), self.cache["training"])

    def training_features(self) -> FeatureMatrix:
        if "training" not in self.cache:
            features = self.design.training_features(self.training, has_intercept=True)
            n_bytes = len(features) * features.n_columns * features.itemsize
            with full_precision(features.device), trusted_pixels():
                if features.is_computed and fits_with_room(n_bytes, HOST):
                    features = features.keep(HOST)
                self.remember(from_pairs(features, self.design.pairs))
        # The settings may have changed since.
        source, verbose = self.design.source, self.design.settings["verbose"]
        device = self.design.device
        return replace(self.cache["training"], source=source, device=device, verbose=verbose)

    def remember(self, training: Any) -> None:
        """Cache the training features or kernel input, on the host."""
        if isinstance(training, FeatureMatrix):
            kept = training.kept
            if kept and isinstance(kept.values, torch.Tensor):
                kept = replace(kept, values=to_numpy(kept.values))
            training = replace(training, samples=self.training, kept=kept, on_read=None)
        elif self.design.features is None:
            training = self.training
        self.cache["training"] = training

    def _measure(self, features: FeatureMatrix, rounds: slice) -> tuple[np.ndarray, np.ndarray]:
        if self.region is None:
            return self.outputs_of(features, rounds), np.zeros(len(features))
        sketch = Sketch(features)
        return self.outputs_of(sketch.features, rounds), self._distances(
            sketch.of(np.arange(len(features)))
        )

    def _distances(self, sketches: torch.Tensor) -> np.ndarray:
        if "distance" not in self.cache:
            self.cache["distance"] = Distance(self.region or {})
        # Only a sample that is very far can overflow.
        return np.nan_to_num(
            to_numpy(self.cache["distance"](sketches)), nan=_FARTHEST, posinf=_FARTHEST
        )


# A model is the sum of its members' outputs, each times a weight for all outputs or for each.
Members = list[tuple[Any, Predictor]]
