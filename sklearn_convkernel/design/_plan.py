"""What a fit keeps in memory, as a pure function of its sizes and one reading of free memory."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from .._runtime.lazy import PART_BYTES
from .._runtime.memory import SPARE_SHARE, spans

# Up to this many features, float64 and an eigendecomposition of their covariance cost little.
MOST_FLOAT64_COLUMNS = 1024
# Below this many rows, the Gram matrix is a small part of a fit.
_FEWEST_INT8_ROWS = 4096
# Large features that are far wider than their Gram matrix are streamed. That costs a second pass,
# and memory then does not grow with their number.
_SMALL_FEATURE_BYTES = 2**28
_MOST_COLUMNS_PER_ROW = 128
_MOST_BATCH_BYTES = 2**30
# A user's kernel is checked whole up to this size, and batch by batch above it.
_LARGEST_WHOLE_CHECK = 6000
_MOST_STRIPS, _LEAST_STRIP_ROWS = 32, 512
# For comparing costs: the rounds of a usual fit, with those that find the best one, and what
# reading an entry of a kept matrix costs, in the multiply-adds of a large product.
_USUAL_ROUNDS = 30
_ENTRY_COST = 100

USER_KERNELS = ("function", "estimator", "precomputed")

Place = Literal["device", "host"]


class FreeMemory(NamedTuple):
    """In bytes. `gpu` is None where the work is done on the host."""

    host: int
    gpu: int | None = None

    def place(self, n_bytes: int) -> Place | None:
        """The fastest place with room for a result that only saves time."""
        if n_bytes <= SPARE_SHARE * (self.host if self.gpu is None else self.gpu):
            return "device"
        return "host" if n_bytes <= SPARE_SHARE * self.host else None

    def less(self, n_bytes: int, place: Place | None) -> "FreeMemory":
        if place == "device" and self.gpu is not None:
            return self._replace(gpu=self.gpu - n_bytes)
        return self._replace(host=self.host - n_bytes) if place else self


@dataclass(frozen=True)
class Job:
    """The sizes and settings of a fit.

    `kernel` is a name, "function" or, if no value may be computed twice, "estimator". `features`
    are "given" as the samples themselves, or computed, in "blocks" or "whole". `earlier_space` is
    that of a checkpoint to be resumed. `int8` allows rounding the features, or if None leaves
    that to the processor.
    """

    n_rows: int
    n_columns: int
    n_outputs: int = 1
    n_batches: int = 1
    batch_size: int = 2560
    has_rounds: bool = True
    kernel: str = "linear"
    solver: str = "auto"
    augments: bool = False
    features: Literal["given", "blocks", "whole"] = "given"
    itemsize: int = 8
    int8: bool | None = None
    extends_primal_model: bool = False
    is_penalised: bool = False
    n_workers: int = 1
    earlier_space: Literal["primal", "dual", "format 1"] | None = None


@dataclass(frozen=True)
class Plan:
    """`space` is "primal", with a coefficient per feature, or "dual", with one per row.

    `features` and `gram` say where those are kept, if at all. `keeps_batch` says that a batch's
    features are kept for their second pass. The model is primal if it has at most
    `most_primal_rounds` rounds.
    """

    space: Literal["primal", "dual"]
    reason: str
    features: Place | None = None
    gram: Place | None = None
    n_bytes: int = 0
    int8: bool = False
    has_few_columns: bool = False
    keeps_batch: bool = False
    checks_whole_gram: bool = False
    most_primal_rounds: float = 0

    def __str__(self) -> str:
        kept = [f"the features{' as int8' * self.int8}"] * bool(self.features)
        kept += ["the Gram matrix"] * bool(self.gram)
        what = f"{' and '.join(kept)} ({self.n_bytes / 1e6:,.0f} MB)" if kept else "no matrix"
        return f"Keeping {what}, since {self.reason}."


def plan_fit(job: Job, free: FreeMemory) -> Plan:
    if job.kernel in USER_KERNELS:
        return _plan_user_kernel(job, free)
    is_linear, is_computed = job.kernel == "linear", job.features != "given"
    int8 = bool(job.int8) and job.n_rows >= _FEWEST_INT8_ROWS and job.kernel != "laplacian"
    row_bytes = job.n_columns * (1 if int8 else job.itemsize)
    feature_bytes = job.n_rows * row_bytes
    gram_bytes = job.itemsize * sum(
        (rows.stop - rows.start) * rows.stop for rows in strip_rows(job.n_rows)
    )

    def place_features(free: FreeMemory) -> Place | None:
        # A transformer's whole output exists beside the copy that is kept.
        n_copies = 2 if job.features == "whole" else 1
        return free.place(n_copies * feature_bytes) if is_computed and not job.augments else None

    at_hand = not is_computed or place_features(free) is not None
    beside_gram = place_features(free.less(gram_bytes, "device"))
    may_be_primal = is_linear and job.earlier_space in (None, "primal")
    most_columns = min(MOST_FLOAT64_COLUMNS, job.batch_size // 2)
    has_few_columns = may_be_primal and job.n_columns <= most_columns and not job.is_penalised
    gram: Place | None = None
    if job.augments:
        reason = "each round augments its batches anew"
    elif has_few_columns:
        reason = f"{job.n_columns:,} columns cost less than a Gram matrix of {job.n_rows:,} rows"
    elif not job.has_rounds:
        reason = "one batch holds all the samples"
    elif is_linear and _must_be_primal(job, at_hand):
        reason = "solver='primal' or a checkpoint asks for primal rounds"
    elif may_be_primal and at_hand and _primal_rounds_cost_less(job):
        reason = "the batches' Gram matrices cost less than the whole one"
    elif free.place(gram_bytes) != "device" or (job.features == "whole" and not beside_gram):
        reason = f"a Gram matrix of {gram_bytes / 1e6:,.0f} MB does not fit"
    else:
        reason, gram = "every round reads the Gram matrix", "device"

    features = beside_gram if gram else place_features(free)
    is_large = feature_bytes > _SMALL_FEATURE_BYTES
    is_wide = is_large and job.n_columns > _MOST_COLUMNS_PER_ROW * job.n_rows
    if is_wide and is_linear and job.features == "blocks" and (gram or not job.has_rounds):
        features, reason = None, f"{reason} and there are far more features than samples"
    elif is_computed and not features and not job.augments:
        reason += f" and features of {feature_bytes / 1e6:,.0f} MB do not fit"

    batch_bytes = job.batch_size * row_bytes
    return Plan(
        "primal" if is_linear and not gram else "dual",
        reason,
        features,
        gram,
        feature_bytes * bool(features) + gram_bytes * bool(gram),
        int8,
        has_few_columns and not job.augments,
        batch_bytes <= _MOST_BATCH_BYTES and free.place(job.n_workers * batch_bytes) == "device",
        most_primal_rounds=_most_primal_rounds(job, free.less(feature_bytes, features)),
    )


def defers_preprocessing(n_bytes: int, is_read_in_batches: bool, free: FreeMemory) -> bool:
    """Whether to preprocess samples as they are read. This comes before the features are known."""
    return n_bytes > PART_BYTES and (is_read_in_batches or 2 * n_bytes > SPARE_SHARE * free.host)


def strip_rows(n_rows: int) -> list[slice]:
    """The rows of each strip in which a Gram matrix's lower triangle is kept."""
    return spans(n_rows, max(_LEAST_STRIP_ROWS, math.ceil(n_rows / _MOST_STRIPS)))


def _plan_user_kernel(job: Job, free: FreeMemory) -> Plan:
    n_bytes = 8 * job.n_rows**2
    gram, reason = free.place(n_bytes), "a kernel's values are read many times"
    if job.kernel == "precomputed":
        gram, reason = None, "the kernel is precomputed"
    elif job.kernel == "estimator":
        gram = gram or "host"  # It refuses for itself what does not fit.
    elif not gram:
        reason = f"a Gram matrix of {n_bytes / 1e6:,.0f} MB does not fit"
    checks_whole = job.n_rows <= _LARGEST_WHOLE_CHECK and free.place(5 * n_bytes) == "device"
    return Plan("dual", reason, gram=gram, n_bytes=n_bytes, checks_whole_gram=checks_whole)


def _must_be_primal(job: Job, has_features_at_hand: bool) -> bool:
    if job.earlier_space in ("primal", "dual"):
        return job.earlier_space == "primal"
    # Format 1 does not record its space. It kept only small or tall computed features.
    n_bytes = job.n_rows * job.n_columns * job.itemsize
    was_kept = job.features != "blocks" or n_bytes <= 2**26 or job.n_columns <= 4 * job.n_rows
    return job.solver == "primal" and has_features_at_hand and (was_kept or not job.earlier_space)


def _primal_rounds_cost_less(job: Job) -> bool:
    whole = job.n_rows**2 * (job.n_columns + _USUAL_ROUNDS * _ENTRY_COST)
    per_batch = job.batch_size * job.n_columns * (job.batch_size + 6 * _ENTRY_COST)
    return _USUAL_ROUNDS * job.n_batches * per_batch < whole


def _most_primal_rounds(job: Job, free: FreeMemory) -> float:
    if job.kernel != "linear" or job.solver == "dual":
        return 0
    if job.solver == "primal" or job.augments or job.extends_primal_model or job.is_penalised:
        return math.inf
    return SPARE_SHARE * free.host // (job.n_columns * job.n_outputs * job.itemsize)
