"""Spectra, bounds and norms of ResNet-18's convolutions at 224x224, beside NumPy and SciPy."""

import numpy as np
from common import print_header, print_row, timed
from resnet import Layer, load_resnet, norm_by_svds, resnet_layers, sedghi_spectrum

from sklearn_convkernel import ConvSpectrumAnalyzer, spectral_norm_bound

# Below this share of the largest value, NumPy's own values are rounding noise.
SMALLEST_COMPARED = 1e-10


def measure(layer: Layer) -> tuple[list[float], list[float]]:
    name, conv, side = layer
    expected, sedghi_seconds = timed(sedghi_spectrum, layer)
    analyzer = ConvSpectrumAnalyzer(side, method="circulant", device="cpu")
    _, spectrum_seconds = timed(analyzer.fit, conv)
    bound, bound_seconds = timed(spectral_norm_bound, conv, side)
    [norm], norm_seconds = timed(lambda: analyzer.spectral_norm_)
    by_svds, svds_seconds = timed(norm_by_svds, conv, side)

    [[lower, upper]] = analyzer.spectral_norm_bounds_
    assert lower / (1 + 1e-6) <= by_svds <= upper
    assert lower <= norm <= upper
    expected = -np.sort(-expected.ravel())
    expected = expected[expected > SMALLEST_COMPARED * expected[0]]
    value_error = abs(analyzer.singular_values_[0, : len(expected)] / expected - 1).max()
    seconds = [sedghi_seconds, spectrum_seconds, bound_seconds, svds_seconds, norm_seconds]
    errors = [value_error, float(bound) / expected[0] - 1, abs(norm / by_svds - 1)]
    print_row(name, *(f"{s:.2f}" for s in seconds), *(f"{e:.1e}" for e in errors))
    return seconds, errors


def main() -> None:
    spectral_norm_bound(load_resnet().conv1, 8)
    times = "Sedghi, s", "spectrum, s", "bound, s", "svds, s", "norm, s"
    print_header("layer", *times, "worst value's error", "bound / Sedghi's - 1", "norm's error")
    seconds, errors = map(np.array, zip(*map(measure, resnet_layers()), strict=True))
    totals, worst = seconds.sum(axis=0), abs(errors).max(axis=0)
    print_row("all", *(f"{s:.2f}" for s in totals), *(f"{e:.1e}" for e in worst))
    print(
        f"Against Sedghi: spectra {totals[0] / totals[1]:.1f}, bounds {totals[0] / totals[2]:.1f}"
    )


if __name__ == "__main__":
    main()
