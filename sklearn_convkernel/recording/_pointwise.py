"""Operations that treat each element on its own: weighted sums, and activations."""

import math
from collections.abc import Callable
from typing import Any

import torch

from ._graph import Operation, Value

Factor = float | torch.Tensor

BATCH_NORMS = {
    *("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm", "_batch_norm_no_update"),
    *("_native_batch_norm_legit", "_native_batch_norm_legit_no_training"),
}
IDENTITIES = {"clone": "self", "_to_copy": "self", "copy": "src"}

_UNIT_SLOPES = (
    *("relu", "hardtanh", "clamp", "clamp_min", "clamp_max", "softshrink", "abs", "nan_to_num"),
    *("tanh", "log_sigmoid_forward", "sin", "cos", "atan", "asinh"),
)
# The largest size of each derivative, rounded up.
_SLOPES = dict.fromkeys(_UNIT_SLOPES, 1.0) | {
    "sigmoid": 0.25,
    "hardsigmoid": 0.16666667,
    "hardswish": 1.5,
    "silu": 1.09983933,
    "mish": 1.08849817,
    "erf": 1.12837917,
}
_GELU_SLOPES = {"none": 1.12890415, "tanh": 1.12899307}
# Softplus jumps to the identity at its threshold. From here on, the jump is lost in rounding.
_SMOOTH_THRESHOLD = 20

_SLOPES_BY_ARGUMENTS: dict[str, Callable[[dict[str, Any]], Factor | None]] = {
    "gelu": lambda a: _GELU_SLOPES[a["approximate"]],
    "leaky_relu": lambda a: max(1.0, abs(a["negative_slope"])),
    "_prelu_kernel": lambda a: number(a["weight"]).abs().clamp(min=1),
    "rrelu_with_noise": lambda a: (
        None if a["training"] else max(1.0, abs(a["lower"] + a["upper"]) / 2)
    ),
    "elu": lambda a: (
        abs(a["scale"]) * max(1.0, abs(a["alpha"] * a["input_scale"]))
        if a["input_scale"] > 0
        else None
    ),
    "celu": lambda a: 1.0 if a["alpha"] > 0 else None,
    "softplus": lambda a: 1.0 if a["threshold"] >= _SMOOTH_THRESHOLD else None,
    "threshold": lambda a: 1.0 if a["threshold"] == a["value"] else None,
}


def slope(operation: Operation) -> Factor | None:
    """The Lipschitz constant of an activation. None for any other operation."""
    if not operation.varies_only_in("self"):
        return _slope_of_formula(operation)
    if operation.name in _SLOPES_BY_ARGUMENTS:
        return _SLOPES_BY_ARGUMENTS[operation.name](operation.arguments)
    return _SLOPES.get(operation.name)


def _slope_of_formula(operation: Operation) -> float | None:
    """Softsign is dispatched as x / (|x| + 1), and SiLU is often written x * sigmoid(x)."""
    x, other = operation.arguments.get("self"), operation.arguments.get("other")
    if operation.name == "mul" and _arguments_behind(other, "sigmoid").get("self") == x:
        return _SLOPES["silu"]
    added = _arguments_behind(other, "add")
    is_softsign = (added.get("other"), added.get("alpha")) == (1, 1) and (
        _arguments_behind(added["self"], "abs").get("self") == x
    )
    is_true_division = operation.name == "div" and not operation.arguments.get("rounding_mode")
    return 1.0 if is_true_division and is_softsign else None


def _arguments_behind(value: Any, name: str) -> dict[str, Any]:
    """Those of the operation of that name whose result `value` is, just as it came."""
    is_result = isinstance(value, Value) and value.layout == value.node.layout
    operation = value.node.operation if is_result else None
    return operation.arguments if operation and operation.name == name else {}


def terms(operation: Operation) -> list[tuple[Value, Factor]] | None:
    """The varying operands and their factors, if the result is their sum plus a constant."""
    name, arguments = operation.name, operation.arguments
    factors: dict[str, Factor]
    if name in IDENTITIES:
        factors = {IDENTITIES[name]: 1.0}
    elif name == "fill":
        factors = {"value": 1.0}
    elif name == "neg":
        factors = {"self": -1.0}
    elif name in ("add", "sub"):
        factors = {"self": 1.0, "other": arguments["alpha"] * (1.0 if name == "add" else -1.0)}
    elif name == "rsub":
        factors = {"self": -1.0 * arguments["alpha"], "other": 1.0}
    elif name == "lerp" and not _varies(arguments["weight"]):
        factors = {"self": 1 - number(arguments["weight"]), "end": number(arguments["weight"])}
    elif name == "mul" and len(operation.varying) == 1:
        varying, fixed = ("self", "other") if _varies(arguments["self"]) else ("other", "self")
        factors = {varying: number(arguments[fixed])}
    elif name == "addcmul" and not all(_varies(arguments[f"tensor{n}"]) for n in (1, 2)):
        varying, fixed = ("tensor1", "tensor2")[:: 1 if _varies(arguments["tensor1"]) else -1]
        factors = {"self": 1.0, varying: arguments["value"] * number(arguments[fixed])}
    elif name == "div" and not (_varies(arguments["other"]) or arguments.get("rounding_mode")):
        factors = {"self": 1 / number(arguments["other"])}
    elif (
        name in BATCH_NORMS and not arguments.get("training") and operation.varies_only_in("input")
    ):
        gains = batch_norm_gains(
            number(arguments["running_var"]),
            arguments.get("eps", arguments.get("epsilon")),
            arguments["weight"] and number(arguments["weight"]),
        )
        factors = {"input": gains.view(-1, *[1] * (len(arguments["input"].shape) - 2))}
    else:
        return None
    return [(arguments[key], factor) for key, factor in factors.items() if _varies(arguments[key])]


def batch_norm_gains(variances: torch.Tensor, eps: Any, weight: Any) -> torch.Tensor:
    gains = (variances + eps).rsqrt()
    return gains if weight is None else gains * weight.to(gains)


def number(argument: Any) -> torch.Tensor:
    """A constant argument in float64. One whose values cannot be read is NaN."""
    if isinstance(argument, Value):
        is_real = argument.constant is not None and not argument.dtype.is_complex
        argument = argument.constant if is_real else math.nan
    # Autograd refuses a tensor that was made in inference mode, but not its copy.
    return torch.as_tensor(argument, dtype=torch.float64).clone()


def _varies(argument: Any) -> bool:
    return isinstance(argument, Value) and argument.varies
