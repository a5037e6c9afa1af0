"""The format of saved estimators, and the migrations that open older ones."""

import inspect
import math
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator

FORMAT = 3
_FORMAT_KEY = "_format"


class Added(NamedTuple):
    """What a format added to a class, with the values that keep the earlier behaviour.

    The value of an attribute may be a function of the saved state.
    """

    format: int
    classes: tuple[str, ...]
    parameters: dict[str, Any]
    attributes: dict[str, Any]


_MYRTLE = ("MyrtleRandomFeatures", "MyrtleKernel")
_BOOSTED = ("BoostedExpmKernelClassifier", "BoostedExpmKernelRegressor")
_ONE_STEP = ("ConvKernelClassifier", "ConvKernelRegressor")
_UNSCALED = {"channels_": None, "scale_channels_": False}


def _of_estimator(*names: str) -> dict[str, Any]:
    return {name: lambda state, name=name: getattr(state["estimator_"], name) for name in names}


def _with_compression(state: dict[str, Any]) -> dict[str, Any] | None:
    channels = state["channels_"]
    return channels and channels | {"drops_outliers": 0 * channels["mean"]}


def _axes(state: dict[str, Any]) -> tuple[Any, ...]:
    """Those that the fit took, which shows in the order of its `image_shape_`."""
    shape, declared = state["input_shape_"], state["image_shape"]
    shape = shape if declared is None else np.empty(shape, bool).reshape(declared).shape
    is_last = shape != state["image_shape_"] or state["data_format"] == "channels_last"
    return shape, {1: 0, 2: None, 3: 2 * is_last}[len(shape)], 2


MIGRATIONS = (
    Added(2, ("ZCATransformer", *_MYRTLE), {"scale_channels": False}, _UNSCALED),
    Added(
        2,
        ("ZCATransformer",),
        {"method": "global", "image_shape": None, "data_format": "auto"},
        {"method_": "global"},
    ),
    Added(
        2,
        ("MyrtleRandomFeatures",),
        {"filters": "random", "windows": "auto"},
        {"adapted_": False, "windows_": ("mean",), "offsets_": None, "input_scale_": 1.0},
    ),
    Added(
        2,
        _BOOSTED,
        {},
        dict.fromkeys(["channels_", "int8_origin_", "data_summary_", "calibration_"]),
    ),
    Added(2, ("BoostedExpmKernelClassifier",), {}, {"multilabel_dtype_": None}),
    Added(
        3,
        _ONE_STEP,
        {
            "pretrained": None,
            "nuisances": None,
            "outliers": "compress",
            "spatial_dims": None,
            "keep_depth": "auto",
            "slabs": "auto",
            "stride": False,
        },
        {
            "pretrained_estimator_": None,
            "nuisances_": (),
            "outliers_": "compress",
            "keep_depth_": False,
            "slabs_": False,
            "stride_": False,
            "member_weights_": lambda _: {"random": 1.0},
            **_of_estimator("calibration_"),
        },
    ),
    Added(3, _BOOSTED, {"nuisances": None}, {"nuisances_": (), "nuisance_pairs_": None}),
    Added(3, _MYRTLE, {}, {"axes_": _axes}),
    Added(3, _BOOSTED, {}, {"region_": None}),
    Added(
        3,
        (*_BOOSTED, *_ONE_STEP),
        {},
        {"held_out_": None, "held_out_score_": math.nan, "novelty_scale_": None},
    ),
    Added(3, ("ZCATransformer", "MyrtleRandomFeatures"), {"outliers": "compress"}, {}),
    Added(3, ("ZCATransformer", *_MYRTLE, *_BOOSTED), {}, {"channels_": _with_compression}),
    Added(
        3,
        ("BoostedExpmKernelClassifier", "ConvKernelClassifier"),
        {},
        {"class_offsets_": 0.0, "n_held_out_": None},
    ),
    Added(3, ("ConvKernelClassifier",), {}, _of_estimator("classes_", "multilabel_dtype_")),
    Added(3, ("ConvKernelRegressor",), {}, _of_estimator("target_shape_")),
)


class Cache(dict[str, Any]):
    """What a fitted estimator could compute again. Pickles and deep copies leave it out."""

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ()


class VersionedEstimator(BaseEstimator):
    """Is pickled with its format number, and migrated when it is unpickled."""

    _cache: Cache

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), _FORMAT_KEY: FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        saved = state.pop(_FORMAT_KEY, 1)
        if saved > FORMAT:
            raise ValueError(
                f"This {type(self).__name__} was saved in format {saved}, and this release of "
                f"sklearn-convkernel reads formats up to {FORMAT}. Upgrade the package."
            )
        for added in _additions(self):
            if added.format > saved:
                fitted = added.attributes.items() if "n_features_in_" in state else ()
                state |= added.parameters
                state |= {name: at(state) if callable(at) else at for name, at in fitted}
        if "n_features_in_" in state and not isinstance(state.get("_cache"), Cache):
            state["_cache"] = Cache()
        super().__setstate__(state)


def neutral_additions(estimator: BaseEstimator) -> set[str]:
    """The parameters newer than format 1, nested ones too, at their default or migrated value."""
    owners = {"": estimator} | {f"{name}__": part for name, part in estimator.get_params().items()}
    neutral = set()
    for prefix, owner in owners.items():
        for added in _additions(owner):
            signature = inspect.signature(type(owner)).parameters
            neutral |= {
                prefix + name
                for name, migrated in added.parameters.items()
                if name in signature
                and repr(getattr(owner, name)) in (repr(migrated), repr(signature[name].default))
            }
    return neutral


def _additions(estimator: Any) -> list[Added]:
    names = {cls.__name__ for cls in type(estimator).__mro__}
    return [added for added in MIGRATIONS if names.intersection(added.classes)]
