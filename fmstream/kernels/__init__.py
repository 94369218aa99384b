"""Numba over plain arrays. Knows no data files and no Arrow."""
