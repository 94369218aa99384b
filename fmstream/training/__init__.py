"""Blocks to a model: spill and shuffle, epochs, validation, checkpoints, the search, Dask."""
