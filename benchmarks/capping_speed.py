"""Halving the norm of each of ResNet-18's convolutions, beside alternating projections in NumPy.

NumPy's run would take about an hour, so it is stopped once it has spent a multiple of our time.
"""

import argparse
import time

import numpy as np
from common import print_header, print_row, timed
from resnet import Layer, polyphase, resnet_layers, symbols

from sklearn_convkernel import ConvSpectrumAnalyzer, SpectralNormProjector

NEAR_ENOUGH = 1.01


def alternate(layer: Layer, cap: float, most_seconds: float) -> tuple[int, float, float]:
    """Sedghi's clipping. Returns its steps, its last measured norm over the cap, and its time."""
    stride, weight = layer.conv.stride[0], layer.conv.weight.double().numpy()
    kernel, support = polyphase(weight, stride), polyphase(np.ones_like(weight), stride)
    taps, start, n_steps = kernel.shape[-1], time.perf_counter(), 0
    while True:
        left, values, right = np.linalg.svd(symbols(kernel, layer.side // stride), False)
        ratio, seconds = values.max() / cap, time.perf_counter() - start
        if ratio <= NEAR_ENOUGH or (n_steps and seconds > most_seconds):
            return n_steps, ratio, seconds
        clipped = left * values.clip(max=cap)[..., None, :] @ right
        kernel = np.fft.ifft2(clipped, axes=(0, 1)).real[:taps, :taps].transpose(2, 3, 0, 1)
        kernel, n_steps = kernel * support, n_steps + 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--patience", type=float, default=8, help="the multiple; inf for no limit")
    patience = parser.parse_args().patience
    ours = "steps", "s", "true norm / cap", "weights moved"
    print_header("layer", *ours, "NumPy: steps", "s", "norm / cap")
    totals = np.zeros(2)
    for layer in resnet_layers():
        analyzer = ConvSpectrumAnalyzer(layer.side, n_values=1, device="cpu")
        cap = analyzer.fit(layer.conv).spectral_norm_[0] / 2
        projector = SpectralNormProjector(cap, input_size=layer.side, device="cpu")
        capped, seconds = timed(projector.fit_transform, layer.conv)
        reached = analyzer.fit(capped).spectral_norm_[0] / cap
        peer_steps, peer_ratio, peer_seconds = alternate(layer, cap, patience * seconds)
        totals += seconds, peer_seconds
        print_row(
            layer.name,
            projector.n_iter_,
            f"{seconds:.2f}",
            f"{reached:.3f}",
            f"{projector.relative_distance_[0]:.1%}",
            peer_steps,
            f"{peer_seconds:.1f}",
            f"{peer_ratio:.3f}",
        )
    print(f"In all {totals[0]:.1f} s against {totals[1]:.1f} s: {totals[1] / totals[0]:.1f} times")


if __name__ == "__main__":
    main()
