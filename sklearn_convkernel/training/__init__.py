"""The rows that a fit learns from, with their weights, copies and splits."""
