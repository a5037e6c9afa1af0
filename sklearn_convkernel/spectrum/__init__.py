"""Singular values of convolution layers, certificates of their norms, and capping them."""
