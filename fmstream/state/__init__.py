"""What a model is: its spec, its parameters and its file."""
