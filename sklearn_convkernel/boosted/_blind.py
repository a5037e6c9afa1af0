"""Steps that learn from labels, fitted again without the rows that a split holds out."""

import warnings
from dataclasses import dataclass, replace

import numpy as np

from ..solvers._batches import BatchSolver
from ..solvers._boosting import Tuning
from ..solvers._problem import Gram
from ..training._set import TrainingSet
from ..training._splits import Split
from ._predictor import Predictor
from ._workspace import Settings, Workspace, build


@dataclass
class BlindSteps:
    """`last` is the latest split that was asked for, and its workspace."""

    settings: Settings
    last: tuple[Split, Workspace] | None = None

    def gram(self, data: TrainingSet, fallback: BatchSolver, split: Split) -> Gram:
        return (self.solver(data, split) or fallback).gram(np.arange(len(data)))

    def solver(self, data: TrainingSet, split: Split) -> BatchSolver | None:
        """A solver of all the rows, whose steps are fitted on the split's training part alone."""
        settings, augments, self.last = self.settings, self.settings.schedule.augments, None
        try:
            part = data.subset(split[0])
            design = settings.design.fitted(replace(part, X=np.asarray(part.X)), augments)[0]
            work, solver = build(settings, design, design.preprocessed(data.X, augments), data)
        except ValueError as error:
            warnings.warn(
                f"A step learns from the labels, and cannot be fitted on the {len(split[0]):,} "
                f"samples that a split trains on: {error}\nIt has therefore seen the held-out "
                "labels, and the flow time and probabilities are overconfident. Make it ask less, "
                "or raise cv.",
                stacklevel=2,
            )
            return None
        self.last = split, work
        return solver

    def rescaled(self, predictor: Predictor, tuning: Tuning) -> tuple[Predictor, Tuning]:
        """Such steps draw their own rows to their classes, so new rows lie as blind ones do."""
        if not (self.last and predictor.region):
            return predictor, tuning
        split, work = self.last
        twin, own = work.with_region(
            predictor, tuning._replace(data=replace(tuning.data, splits=[split]))
        )
        scale = {name: (twin.region or predictor.region)[name] for name in ("usual", "limits")}
        predictor = replace(predictor, region=predictor.region | scale)
        return predictor, tuning._replace(held_out=own.held_out)
