"""
Toeplitz and circulant spectra
==============================

A zero-padded convolution is a Toeplitz matrix. These figures, after Grishina's report, show how
well two circulants predict its singular values.
"""

import matplotlib.pyplot as plt
import numpy as np

from sklearn_convkernel.plot import SpectraDisplay, SpectrumErrorDisplay

bank = np.random.default_rng(0).standard_normal((2, 2, 3, 3))
two_taps = [[[1, 2]]]

figure, axes = plt.subplots(1, 3, figsize=(14, 4.2), layout="constrained")
SpectraDisplay.from_filter(bank, input_size=5, ax=axes[0])
axes[0].set_title("A random 2x2x3x3 filter on 5x5 pixels")
SpectrumErrorDisplay.from_filter(bank, [4, 6, 8, 12, 16, 24], ax=axes[1])
axes[1].set_title("The same filter on larger images")
# The last true value of this filter is nearly 0, which no circulant foresees. Setting that one
# value to 0 makes the error fall as 1 / n, and not as 1 / sqrt(n).
errors = SpectrumErrorDisplay.from_filter(two_taps, [(2**k,) for k in range(2, 10)], ax=axes[2])
axes[2].set_title("The filter (1, 2)")
figure.savefig("spectra.png", dpi=90)
print("Saved spectra.png")
