"""Files and tables to Arrow batches."""
