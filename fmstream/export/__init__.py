"""A saved model as files to serve from."""
