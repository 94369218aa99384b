"""What a model has learned, for people: explanations and the report."""
