"""Parameters and features to predictions: the table, its file, scoring and metrics."""
