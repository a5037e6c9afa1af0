"""Putting a fit under the penalty, for the kinds of nuisance that do not carry the label."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from .._pixels.channels_mixin import trusted_pixels
from .._runtime.device import to_numpy
from .._runtime.lazy import PART_BYTES
from .._runtime.memory import HOST, require_memory, spans
from ..design._design import Design
from ..design._feature_matrix import FeatureMatrix
from ..design._kernels import NamedKernel
from ..solvers._leave_out import Errors, LeaveOut
from ..training._copies import copies_in_gram
from ..training._set import TrainingSet
from ._pairs import Pairs, check_nuisances
from ._penalty import (
    PenalisedFeatures,
    differences_of,
    from_pairs,
    inner_products,
    own_products,
    whitener_of,
)

# The ridge is this share of the features' total variance, for each pair.
_RIDGE = 1 / 20_000
# A model of many rows has a use for the penalised directions, so past this many the ridge grows.
_MOST_ROWS_AT_FULL_STRENGTH, _MOST_WEAKENING = 1500, 10
# It must outweigh the rounding in the products of the differences this many times.
_ROUNDINGS = 100
_LEAST_VARIANCE_LEFT = 1e-3
_MOST_SCORED_ROWS = 512
# What the penalty may cost in held-out R^2. That of coded classes can fall by a few per cent of
# itself even where accuracy rises, but a regressor's is its score.
_HARMLESS_SHARE, _HARMLESS_FOR_REGRESSION = 0.04, 0.005


def penalise(
    design: Design, features: FeatureMatrix, data: TrainingSet, nuisances: Any, is_dual: bool
) -> tuple[Design, FeatureMatrix]:
    """The design with the kinds that are kept, and the training features under their penalty."""
    if design.pairs is not None:
        return design, from_pairs(features, design.pairs)
    is_auto = isinstance(nuisances, str) and nuisances == "auto"
    if not nuisances or (is_auto and not design.has_images(data.X.shape[1:])):
        return design, features
    if not (pairs := Pairs(data.X, check_nuisances(nuisances), design.axes(data.X))):
        return design, features
    if is_dual:
        n_bytes = 4 * len(pairs) * features.samples.nbytes // len(data)
        what = f"A dual model's {len(pairs):,} pairs of changed samples"
        require_memory(n_bytes, HOST, what, "Use kernel='linear', or set nuisances=None.")
    changed: list[np.ndarray] = []

    def parts() -> Iterator[tuple[np.ndarray, FeatureMatrix, np.ndarray]]:
        for part in spans(len(pairs), PART_BYTES // (8 * data.X[0].size)):
            changed.extend([samples := design.preprocessed(pairs.changed(part))] * is_dual)
            yield samples, features, pairs.rows[part]

    with trusted_pixels():
        differences = differences_of(features, len(pairs), parts())
    products, rows = own_products(features, differences), data.sample_rows(_MOST_SCORED_ROWS, 0)
    gram = NamedKernel("linear", features, features).gram(rows)
    if (variance := float(gram.diagonal().mean() - gram.double().mean())) <= 0:
        return design, features
    weakening = float(np.clip(len(data) / _MOST_ROWS_AT_FULL_STRENGTH, 1, _MOST_WEAKENING))
    rounding = torch.finfo(gram.dtype).eps * float(products.diagonal().mean())
    ridge = max(_RIDGE * weakening * variance, _ROUNDINGS * rounding)

    def whitener(kinds: list[int]) -> torch.Tensor:
        is_used = np.isin(pairs.kind_of, kinds)
        return whitener_of(products, ridge * is_used.sum(), is_used)

    kinds, every_row = list(range(len(pairs.kinds))), np.arange(len(data))
    cross = None if features.is_computed else inner_products(features, every_row, differences)
    own = (inner_products(features, rows, differences) if cross is None else cross[rows]).double()
    if is_auto:
        kinds = _harmless(kinds, data.subset(rows), gram, lambda some: own @ whitener(some))
    if not kinds:
        return design, features
    design = replace(design, nuisances=tuple(pairs.kinds[index] for index in kinds))
    whitening = whitener(kinds)
    if design.kernel != "linear":
        # The penalty takes most of the variance, which would leave such a kernel nearly linear.
        left = 1 - float((own @ whitening).var(dim=0, correction=0).sum()) / variance
        design = replace(design, gamma=design.gamma / max(left, _LEAST_VARIANCE_LEFT))
    if is_dual:
        used = np.isin(pairs.kind_of, kinds)
        before, after = np.array(features.samples[pairs.rows[used]]), np.concatenate(changed)[used]
        design = replace(
            design, pairs={"before": before, "after": after, "ridge": ridge * len(after)}
        )
    penalised = PenalisedFeatures.under(features, differences, to_numpy(whitening), cross)
    return design, replace(penalised, sources=pairs.rows)


def _harmless(
    kinds: list[int],
    data: TrainingSet,
    gram: torch.Tensor,
    project: Callable[[list[int]], torch.Tensor],
) -> list[int]:
    """Drop the most harmful kinds, until the others together do not clearly lose."""
    leave_out = LeaveOut.of(data.with_copies(partial(copies_in_gram, gram)), gram.device)
    plain = leave_out.errors(gram)
    of_classes = _HARMLESS_SHARE * max(0, plain.score)
    margin = of_classes if data.is_classification else _HARMLESS_FOR_REGRESSION

    def errors(some: list[int]) -> Errors:
        projections = project(some).to(gram.dtype)
        return leave_out.errors(gram - projections @ projections.T)

    def loses(some: list[int], standard_errors: int) -> bool:
        penalised = errors(some)
        return plain.beats(penalised, margin, standard_errors) or penalised.gives_up_an_output(
            plain, margin
        )

    if not loses(kinds, 1):
        return kinds
    ranked = sorted(kinds, key=lambda kind: errors([kind]).worst_change(plain))[1:]
    # Where one kind carries the label, the others no longer get the benefit of the doubt.
    while ranked and loses(ranked, 0):
        del ranked[0]
    return sorted(ranked)
