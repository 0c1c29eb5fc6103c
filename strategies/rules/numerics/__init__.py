"""Arithmetic that the rules share, and its fast kernels."""
