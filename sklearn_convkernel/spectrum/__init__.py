"""The estimators of spectra and of caps, and their reading of filters."""
