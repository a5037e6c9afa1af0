"""Behaviour that scikit-learn's base classes leave to each estimator."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import make_dataclass
from typing import Any, TypeVar, cast, dataclass_transform

from sklearn import get_config
from sklearn.base import TransformerMixin
from sklearn.utils import Tags

from .._runtime.device import give_back_gpu_memory
from .formats import Cache, VersionedEstimator

Fit = TypeVar("Fit", bound=Callable[..., Any])
Class = TypeVar("Class", bound=type)


class ArrayTransformer(TransformerMixin, VersionedEstimator):
    """Takes samples with any number of axes, and keeps float32 as float32."""

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def public(cls: Class) -> Class:
    """Pickle a class under its public name, so that saved models outlive a move of its file."""
    cls.__module__ = "sklearn_convkernel"
    return cls


@dataclass_transform(kw_only_default=True, eq_default=False)
def with_constructor(cls: Class) -> Class:
    """Write the `__init__` that stores each public, annotated default of a class and its bases.

    The class itself must not be a dataclass: Dask would hash it by those fields alone.
    """
    fields = [
        (name, hint, vars(owner)[name])
        for owner in reversed(cls.__mro__)
        for name, hint in inspect.get_annotations(owner).items()
        if name in vars(owner) and not name.startswith("_")
    ]
    constructor = vars(make_dataclass(cls.__name__, fields, kw_only=True))["__init__"]
    type.__setattr__(cls, "__init__", constructor)
    return cls


def all_or_nothing(fit: Fit) -> Fit:
    """Make `fit` replace the whole fitted state or, if it fails or is interrupted, none of it.

    Either way, the GPU memory that it used is given back.
    """

    @functools.wraps(fit)
    def guarded(self: Any, *args: Any, **kwargs: Any) -> Any:
        state = vars(self)
        before = state.copy()
        try:
            for name in before:
                if name.endswith("_") and not name.startswith("_"):
                    del state[name]
            state["_cache"] = Cache()
            return fit(self, *args, **kwargs)
        except BaseException:
            state.clear()
            state.update(before)
            raise
        finally:
            give_back_gpu_memory(self.device)

    return cast(Fit, guarded)


def refuse_data_frames(transformer: Any, result: str) -> None:
    """Explain what would fail in `set_output`, when a result is not a table."""
    container = getattr(transformer, "_sklearn_output_config", {}).get("transform")
    if (container or get_config()["transform_output"]) != "default":
        raise ValueError(
            f"A data frame cannot hold {result}. Call set_output(transform='default') on the "
            f"{type(transformer).__name__}, or pass flat rows."
        )


class guarded_by:
    """Like scikit-learn's `available_if`, but the check's own `AttributeError` reaches the user."""

    def __init__(self, check: Callable[[Any], None]) -> None:
        self.check = check

    def __call__(self, method: Callable[..., Any]) -> Any:
        self.method = method
        return functools.update_wrapper(self, method)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is not None:
            self.check(instance)
        return self.method.__get__(instance, owner)
