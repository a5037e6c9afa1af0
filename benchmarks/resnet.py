"""What the benchmarks of spectra share: a trained ResNet-18, and Sedghi's method in NumPy."""

from typing import Any, NamedTuple

import numpy as np
import timm
import torch
from scipy.sparse.linalg import LinearOperator, svds

EXAMPLE = torch.zeros(1, 3, 224, 224)


class Layer(NamedTuple):
    name: str
    conv: Any
    side: int


def load_resnet() -> torch.nn.Module:
    return timm.create_model("resnet18.a1_in1k", pretrained=True).eval().requires_grad_(False)


def resnet_layers() -> list[Layer]:
    model, layers = load_resnet(), []
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Conv2d):
            module.register_forward_pre_hook(
                lambda conv, inputs, name=name: layers.append(Layer(name, conv, inputs[0].shape[3]))
            )
    model(EXAMPLE)
    for layer in layers:
        layer.conv._forward_pre_hooks.clear()
    return layers


def polyphase(weight: np.ndarray, stride: int) -> np.ndarray:
    """Sedghi's method knows no stride, so give it the equivalent filter of stride 1."""
    c_out, _, side, _ = weight.shape
    if side == 1:
        return weight
    taps = -(-side // stride)
    padded = np.pad(weight, [(0, 0)] * 2 + [(0, taps * stride - side)] * 2)
    phases = padded.reshape(c_out, -1, taps, stride, taps, stride).transpose(0, 1, 3, 5, 2, 4)
    return phases.reshape(c_out, -1, taps, taps)


def symbols(kernel: np.ndarray, grid: int) -> np.ndarray:
    return np.fft.fft2(kernel.transpose(2, 3, 0, 1), (grid, grid), axes=(0, 1))


def sedghi_spectrum(layer: Layer) -> np.ndarray:
    stride = layer.conv.stride[0]
    kernel = polyphase(layer.conv.weight.double().numpy(), stride)
    return np.linalg.svd(symbols(kernel, layer.side // stride), compute_uv=False)


def norm_by_svds(conv: Any, side: int) -> float:
    """SciPy's largest singular value of the real layer, in float64."""
    weight, settings = conv.weight.double(), {"stride": conv.stride, "padding": conv.padding}
    inputs = (1, conv.in_channels, side, side)
    outputs = conv(torch.zeros(inputs)).shape

    def forward(vector: np.ndarray) -> np.ndarray:
        return torch.conv2d(torch.tensor(vector).view(inputs), weight, **settings).numpy().ravel()

    def backward(vector: np.ndarray) -> np.ndarray:
        gradient = torch.tensor(vector).view(outputs)
        return torch.nn.grad.conv2d_input(inputs, weight, gradient, **settings).numpy().ravel()

    shape = outputs.numel(), np.prod(inputs)
    operator = LinearOperator(shape, forward, backward, dtype=float)
    return svds(operator, k=1, tol=1e-3, return_singular_vectors=False, random_state=0)[0]
