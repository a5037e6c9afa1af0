"""
Capping one layer
=================

Halve the norm of a layer by each method, and see why the second process of Grishina's report is no
way to do it.
"""

import matplotlib.pyplot as plt
import numpy as np

from sklearn_convkernel import SpectralNormProjector, spectral_norm_bound
from sklearn_convkernel.plot import ConvergenceDisplay

SIDE = 8
bank = np.random.default_rng(0).standard_normal((8, 8, 3, 3))
geometry = {"input_size": SIDE, "padding_mode": "circular"}
cap = float(spectral_norm_bound(bank, **geometry)) / 2

figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4.2), layout="constrained")
ConvergenceDisplay.from_filter(
    bank, cap, methods=["alternating", "extrapolated", "nearest"], ax=left, **geometry
)
left.set_title("Halving the norm (rescaling moves the weights 50%)")

# Grishina's second process goes to Chan's circulant before each clipping. That tapers the outer
# taps again and again, even once the norm is low enough, until a 1x1 filter is left.
shares = 1 - abs(np.arange(-1, 2)) / SIDE
taper = np.outer(shares, shares)
clip = SpectralNormProjector(cap, method="alternating", max_iter=1, **geometry)
outer_shares = []
for _ in range(40):
    outer_shares.append(1 - np.sum(bank[..., 1, 1] ** 2) / np.sum(bank**2))
    bank = clip.fit_transform(taper * bank)
right.semilogy(outer_shares, ".-")
right.set(xlabel="Step", ylabel="Share of the filter's energy off its centre")
right.set_title("The second process ends in a 1x1 filter")
figure.savefig("capping.png", dpi=90)
print("Saved capping.png")
