"""Loading a network, recognising its weights, and finding what images it takes."""

import copy
import hashlib
import math
import os
from typing import Any

import torch

from .._runtime.device import to_numpy
from .._runtime.extras import import_extra
from .._runtime.generators import borrowed_generators
from .._runtime.paths import expand_home

# ImageNet's convolutional networks gain little above the first side, where a transformer, with its
# coarse patches, needs the second.
_LEAST_SIDE, _FULL_SIDE = 128, 224


def load_network(network: Any) -> torch.nn.Module:
    """A float32 copy on the host, from a module, a timm name or a folder."""
    if isinstance(network, torch.nn.Module):
        module = copy.deepcopy(network)
    elif isinstance(network, str | os.PathLike):
        module = _from_timm(network)
    else:
        raise ValueError(
            "Name the pretrained network: a timm name such as 'convnext_atto.d2_in1k', a folder "
            f"with its config.json and weights, or a torch module; got {network!r}."
        )
    return module.cpu().float().eval()


def _from_timm(network: str | os.PathLike[str]) -> torch.nn.Module:
    timm = import_extra("timm", "pretrained")
    name = f"local-dir:{folder}" if (folder := expand_home(network)).is_dir() else str(network)
    if not name.startswith(("local-dir:", "hf-hub:")) and not timm.is_model(name):
        raise ValueError(
            f"{name!r} is neither a folder nor a network that timm knows. "
            "timm.list_pretrained('*dino*') searches its names."
        )
    try:
        # The weights are first drawn at random.
        with borrowed_generators():
            return timm.create_model(name, pretrained=True, num_classes=0)
    except Exception as error:  # The hub's client raises kinds of its own.
        raise OSError(
            f"timm could not load {str(network)!r}: {error}\nCheck the name and the connection. "
            "Without a connection, name a folder with the network's config.json and "
            "model.safetensors, as `hf download timm/<name> --local-dir <folder>` makes."
        ) from error


def hash_weights(module: torch.nn.Module) -> str:
    """Of the values alone, so that it outlives a renaming of the layers."""
    tensors = filter(torch.is_floating_point, module.state_dict().values())
    digests = sorted(hashlib.sha256(to_numpy(tensor).tobytes()).digest() for tensor in tensors)
    return hashlib.sha256(b"".join(digests)).hexdigest()


def input_channels(module: torch.nn.Module) -> int:
    convolutions = (part for part in module.modules() if isinstance(part, torch.nn.Conv2d))
    return next((convolution.in_channels for convolution in convolutions), 3)


def automatic_size(module: torch.nn.Module, sides: tuple[int, ...]) -> tuple[int, ...]:
    """Nothing is known of a user's own module, which therefore gets the images as they are."""
    config = getattr(module, "pretrained_cfg", {})
    if not config and not type(module).__module__.startswith("torchvision."):
        return sides
    own = config.get("input_size", [getattr(module, "image_size", _FULL_SIDE)])[-1]
    if config.get("fixed_input_size") or hasattr(module, "image_size"):
        return (min(own, _FULL_SIDE) if hasattr(module, "set_input_size") else own,) * 2
    return (min(own, max(_LEAST_SIDE, math.isqrt(math.prod(sides)))),) * 2


def candidate_layers(module: torch.nn.Module) -> list[str]:
    """The stages that timm lists or, for any other module, its parts and those of its lists."""
    if isinstance(module, torch.jit.ScriptModule):
        return []  # It takes no hooks.
    stages = (stage["module"] for stage in getattr(module, "feature_info", ()))
    if listed := [name for name in stages if name in dict(module.named_modules())]:
        return listed
    names = []
    for name, child in module.named_children():
        is_list = isinstance(child, torch.nn.Sequential | torch.nn.ModuleList)
        names += [f"{name}.{inner}" for inner, _ in child.named_children()] if is_list else [name]
    return names
