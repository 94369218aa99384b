"""Training and scoring on Dask. docs/cluster.md describes the design."""
