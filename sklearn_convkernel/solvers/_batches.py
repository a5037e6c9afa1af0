"""A round's batches, solved in this process or as tasks."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np
import torch

from .._runtime.device import resolve_device
from .._runtime.memory import HOST, TILE_VALUES, gpu_tile_bytes, spans
from .._runtime.precision import full_precision
from .._runtime.tasks import Shared, Workers
from ..design._spaces import PrimalSpace, Space
from ._batch_flow import FlowTime, solve_together
from ._column_flow import Factor
from ._problem import Gram, Problem

# A round need not be as exact as a single solve, since the next one corrects it.
_SLACK = 50

# Some rows, and the further arguments of a function of their Gram matrix.
GramJob = tuple[np.ndarray, tuple[Any, ...]]


class Model(NamedTuple):
    """A model or an update: dual coefficients, the space's own coefficients, and intercepts."""

    alpha: torch.Tensor
    coefficients: torch.Tensor
    intercept: torch.Tensor

    def to(self, device: torch.device) -> "Model":
        return Model(*(part.to(device) for part in self))


@dataclass
class BatchSolver:
    """If the problem's targets are what an earlier model has left over, `known` is the rest."""

    space: Space
    problem: Problem
    known: torch.Tensor | None = field(default=None, kw_only=True)

    @property
    def column_space(self) -> PrimalSpace | None:
        """The space, if it has so few columns that no Gram matrix is formed."""
        space = self.space
        return space if isinstance(space, PrimalSpace) and space.has_few_columns else None

    def gram(self, rows: np.ndarray) -> Gram:
        space = self.column_space
        return Factor(space.features.dense(rows)) if space else self.space.gram(rows)

    def predict(self, rows: np.ndarray, model: Model) -> torch.Tensor:
        return self.space.outputs(rows, model.coefficients) + model.intercept

    def map_grams(self, function: Callable[..., Any], jobs: Iterable[GramJob]) -> Iterator[Any]:
        return (function(self.space.gram(rows), *arguments) for rows, arguments in jobs)

    def solve(
        self, batches: np.ndarray, model: Model, flow_time: FlowTime, round_index: int
    ) -> Iterator[Model]:
        """What each batch would add to `model`. Its `alpha` is for the batch's rows alone."""
        if space := self.column_space:
            yield from self._solve_by_columns(space, batches, model, flow_time)
            return
        device = self.problem.targets.device
        # A batch's matrix is held about four times, in float64.
        together = 1 if device == HOST else gpu_tile_bytes(device) // (32 * len(batches[0]) ** 2)
        for part in spans(len(batches), together):
            flows, residuals, lifts = [], [], []
            for batch in batches[part]:
                gram, outputs, lift = self.space.visit(batch, model.coefficients, round_index)
                flows.append(self.problem.flow(gram, batch))
                residuals.append(self.problem.targets[batch] - outputs - model.intercept)
                lifts.append(lift)
            for alpha, offset in solve_together(flows, residuals, flow_time, _SLACK):
                yield Model(alpha, lifts.pop(0)(alpha), offset)
            # It holds the batch's images or features.
            del lift

    def _solve_by_columns(
        self, space: PrimalSpace, batches: np.ndarray, model: Model, flow_time: FlowTime
    ) -> Iterator[Model]:
        coefficients = space.with_base(model.coefficients)
        for part in spans(len(batches), TILE_VALUES // (batches.shape[1] * len(coefficients))):
            rows = batches[part]
            features = space.features.dense(rows.ravel()).unflatten(0, rows.shape)
            residuals = self.problem.targets[rows] - features @ coefficients - model.intercept
            flow = self.problem.flow(Factor(features), rows)
            yield from map(Model, *flow.solve_with_coefficients(residuals, flow_time))


@dataclass
class RemoteBatchSolver(BatchSolver):
    """The workers get the samples once, and the model once a round. Each finds its own `device`.

    Rows travel as lists. joblib would put an array on one worker, and lose it with that worker.
    """

    space: PrimalSpace
    samples: Shared
    workers: Workers
    device: str

    @cached_property
    def data(self) -> Shared:
        space = replace(self.space, features=self.space.features.of(None))
        return Shared((space, self.problem.to(HOST), self.device))

    def gram(self, rows: np.ndarray) -> Gram:
        if self.column_space:
            return super().gram(rows)
        [gram] = self.map_grams(methodcaller("cpu"), [(rows, ())])
        return gram.to(self.problem.targets.device)

    def predict(self, rows: np.ndarray, model: Model) -> torch.Tensor:
        parts = np.array_split(rows, min(len(rows), self.workers.count))
        return torch.cat(list(self._map_model(_predict, parts, model)))

    def solve(
        self, batches: np.ndarray, model: Model, flow_time: FlowTime, round_index: int
    ) -> Iterator[Model]:
        return self._map_model(_solve, batches, model, flow_time, round_index)

    def map_grams(self, function: Callable[..., Any], jobs: Iterable[GramJob]) -> Iterator[Any]:
        return self._map(_of_gram, ((rows, (function, *rest)) for rows, rest in jobs))

    def _map(self, work: Callable, jobs: Iterable[GramJob]) -> Iterator[Any]:
        shared = self.samples, self.data, work
        return self.workers.map(_task, ((*shared, rows.tolist(), *rest) for rows, rest in jobs))

    def _map_model(self, work: Callable, parts: Any, model: Model, *rest: Any) -> Iterator[Any]:
        shared = Shared(model._replace(alpha=model.alpha.new_empty(0)).to(HOST))
        results = self._map(work, ((rows, (shared, *rest)) for rows in parts))
        return (result.to(model.intercept.device) for result in results)


def _task(samples: Shared, data: Shared, work: Callable, rows: list[int], *arguments: Any) -> Any:
    space, problem, device_name = data.value
    device = resolve_device(device_name)
    space = replace(space, features=replace(space.features, samples=samples.value, device=device))
    local = (at.value.to(device) if isinstance(at, Shared) else at for at in arguments)
    with full_precision(device):
        return work(BatchSolver(space, problem.to(device)), np.array(rows), *local)


def _predict(solver: BatchSolver, rows: np.ndarray, model: Model) -> torch.Tensor:
    return solver.predict(rows, model).to(HOST)


def _of_gram(solver: BatchSolver, rows: np.ndarray, function: Callable, *arguments: Any) -> Any:
    return function(solver.space.gram(rows), *arguments)


def _solve(solver: BatchSolver, batch: np.ndarray, *arguments: Any) -> Model:
    return next(solver.solve(batch[None], *arguments)).to(HOST)
