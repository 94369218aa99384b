"""Data to predictions and metrics, in batches and row by row."""
