"""Volumes, seen by two-dimensional steps."""
