"""The norms of a whole model's layers."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from textwrap import fill
from typing import Any, NamedTuple

import torch
from torch import nn

from .._runtime.device import resolve_device
from .._runtime.extras import import_extra
from .._runtime.progress import Verbose, progress
from .._sklearn.estimator import public
from .._sklearn.parameters import check_choice, check_verbose
from ..operators import MATRIX, Chance, compute_norms, upper_bounds
from ._trace import Use, trace


@public
class LayerNorms(NamedTuple):
    """A row of a `ModelReport`: one layer at one input size.

    Attributes
    ----------
    name, type : str
        The layer's name in the model, and that of its class. Where the weight is not called
        "weight", its own name follows the layer's.
    weight_shape, input_size : tuple of int
        The shape of its weight, and the sides of its input: none for a Linear layer.
    spectral_norm, lower, upper : float
        The norm of the layer as it really runs, and certified bounds of it. With `bounds_only`,
        the first two are NaN and 0.
    reshaped_norm : float
        The norm of the weight as a matrix with a row per output channel, which torch's
        `spectral_norm` divides by. NaN with `bounds_only`.
    batch_norm : str or None
        The name of the module that was folded in, if one was.

    Examples
    --------
    >>> import torch
    >>> from sklearn_convkernel import analyze_model
    >>> [row] = analyze_model(torch.nn.Conv2d(3, 8, 3), torch.zeros(1, 3, 16, 12))
    >>> row.weight_shape, row.input_size
    ((8, 3, 3, 3), (16, 12))
    >>> row.lower <= row.spectral_norm <= row.upper
    True
    """

    name: str
    type: str
    weight_shape: tuple[int, ...]
    input_size: tuple[int, ...]
    spectral_norm: float
    lower: float
    upper: float
    reshaped_norm: float
    batch_norm: str | None


@public
@dataclass(frozen=True, repr=False)
class ModelReport:
    """What `analyze_model` found. It prints as a table, and iterates over its rows.

    Attributes
    ----------
    rows : list of LayerNorms
        A row per layer. A layer that ran at several input sizes has a row for each.
    skipped : dict
        The reason, by name, for every module with weights that has no row, and for every one
        that can stretch its input in a way that no row counts.
    failure_probability : float or None
        If given, the rows' `upper` are probabilistic: one is wrong with at most this probability.

    Examples
    --------
    >>> import torch
    >>> from sklearn_convkernel import analyze_model
    >>> model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8))
    >>> report = analyze_model(model, torch.zeros(1, 3, 16, 16))
    >>> [row.name for row in report], report.skipped
    (['0'], {'1': 'not a convolution or a Linear layer'})
    """

    rows: list[LayerNorms]
    skipped: dict[str, str]
    failure_probability: float | None = None

    @property
    def has_norms(self) -> bool:
        """False if only the upper bounds were asked for."""
        return not any(math.isnan(row.spectral_norm) for row in self.rows)

    def __iter__(self) -> Iterator[LayerNorms]:
        return iter(self.rows)

    def __getitem__(self, index: int) -> LayerNorms:
        return self.rows[index]

    def __len__(self) -> int:
        return len(self.rows)

    def to_frame(self) -> Any:
        """The rows as a pandas DataFrame."""
        return import_extra("pandas", "pandas").DataFrame(self.rows, columns=LayerNorms._fields)

    def __repr__(self) -> str:
        table = [["layer", "type", "weight", "input", "norm", "lower", "upper", "reshaped"]]
        for row in self.rows:
            shapes = ("x".join(map(str, shape)) for shape in (row.weight_shape, row.input_size))
            norms = (
                f"{row.spectral_norm:#.5g}",
                _outward(row.lower, ROUND_FLOOR),
                _outward(row.upper, ROUND_CEILING),
                f"{row.reshaped_norm:#.5g}",
            )
            table.append([row_label(row), row.type, *shapes, *norms])
        if not self.has_norms:
            table = [[*cells[:4], cells[6]] for cells in table]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = [
            "  ".join(map(format, cells, map("{}{}".format, "<<<<>>>>", widths))) for cells in table
        ]
        if self.failure_probability is not None:
            lines.append(
                "The upper bounds are probabilistic: one of them is wrong with a probability of "
                f"at most {self.failure_probability:g}."
            )
        by_reason = defaultdict(list)
        for name, reason in self.skipped.items():
            by_reason[reason].append(_printable(name))
        for reason, names in by_reason.items():
            lines.append(
                fill(f"Skipped, {reason}: {', '.join(names)}", 100, subsequent_indent="  ")
            )
        return "\n".join(lines)


def analyze_model(
    model: nn.Module,
    example: Any,
    *,
    fold_batchnorm: bool = False,
    bounds_only: bool = False,
    failure_probability: float | None = None,
    random_state: Any = None,
    device: str = "auto",
    verbose: Verbose = "auto",
) -> ModelReport:
    """The norm of each convolution and Linear layer of a model, with a certified interval.

    One forward pass in evaluation mode shows each convolution and matrix product that runs, with
    its weight, its padding and its input size, and leaves the model as it was.

    Parameters
    ----------
    model : torch.nn.Module
    example : tensor, tuple or dict
        The model's input, a tuple of its arguments, or a dict of its keyword arguments. An input
        that is itself a tuple or a dict goes in a tuple of one.
    fold_batchnorm : bool, default=False
        Where a layer's output goes straight into a batch norm, give the norm of the two together,
        with the running statistics. If the output also goes elsewhere, the layer alone has a row
        too.
    bounds_only : bool, default=False
        Compute only the upper bounds, which is several times faster.
    failure_probability : float, default=None
        Give tight, probabilistic upper bounds, one of which is wrong with at most this
        probability. None gives the certificates, which always hold.
    random_state : int, RandomState instance or None, default=None
        The seed of the probabilistic bounds.
    device : str, default="auto"
        Where the norms are computed. The forward pass runs where the model is.
    verbose : bool or "auto", default="auto"
        Show a progress bar. "auto" does so for long work in a terminal or a notebook.

    Returns
    -------
    report : ModelReport

    Examples
    --------
    >>> import torch
    >>> from sklearn_convkernel import analyze_model
    >>> model = torch.nn.Sequential(torch.nn.Conv1d(1, 1, 3, padding=1), torch.nn.PReLU())
    >>> model[0].weight.data[:] = torch.tensor([1, 2, 3])
    >>> analyze_model(model, torch.zeros(1, 1, 5))
    layer  type    weight  input    norm   lower   upper  reshaped
    0      Conv1d  1x1x3   5      5.5385  5.5385  5.5386    3.7417
    Skipped, not a convolution or a Linear layer: 1
    """
    check_choice("fold_batchnorm", fold_batchnorm, (True, False))
    check_choice("bounds_only", bounds_only, (True, False))
    check_verbose(verbose)
    where, chance = resolve_device(device), Chance.of(failure_probability, random_state)
    uses, names, omitted = trace(model, example, fold_batchnorm)
    skipped = {names[module]: omission.reason for module, omission in omitted.items()}
    for use in uses:
        if use.input_size is None:
            skipped[use.name] = "it did not run on the example"
        elif use.padding_gain > 1:
            skipped[use.name] = "its row does not count the padding before a transposed convolution"
    uses = [use for use in uses if use.input_size is not None]
    with torch.no_grad():
        for use in uses:
            use.checked_filter()
        rows = [
            _row(use, names, where, bounds_only, chance)
            for use in progress(uses, "Layer norms", verbose)
        ]
    return ModelReport(rows, skipped, chance.failure_probability if chance else None)


def _row(
    use: Use,
    names: dict[nn.Module, str],
    device: torch.device,
    bounds_only: bool,
    chance: Chance | None,
) -> LayerNorms:
    weight = use.checked_filter().to(device)
    folded = weight.double() * use.gains(weight)
    if bounds_only:
        value, lower, reshaped = math.nan, 0.0, math.nan
        upper = float(upper_bounds(folded, use.geometry, chance).max())
    else:
        norms = compute_norms(folded[None], use.geometry, verbose=False, chance=chance)
        value, lower, upper = map(float, norms)
        reshaped = value
        if not use.is_linear:
            matrix = (folded.transpose(0, 1) if use.transposed else folded).flatten(1)
            reshaped = float(compute_norms(matrix[None, ..., None], MATRIX, verbose=False).value)
    return LayerNorms(
        use.name,
        type(use.module).__name__,
        tuple(weight.shape[:2] if use.is_linear else weight.shape),
        use.input_size or (),
        value,
        lower,
        upper,
        reshaped,
        names.get(use.batch_norm),
    )


def row_label(row: LayerNorms) -> str:
    return _printable(row.name) + (f" + {_printable(row.batch_norm)}" if row.batch_norm else "")


def _outward(bound: float, rounding: str) -> str:
    """A printed bound must still be one."""
    return f"{float(Context(5, rounding).create_decimal(bound)):#.5g}"


def _printable(name: str) -> str:
    return (name if name.isprintable() else repr(name)) or "(model)"
