"""Loads and launches the kernels of one wheel."""
