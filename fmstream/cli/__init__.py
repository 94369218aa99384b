"""Parses, calls the library, prints. Imports the heavy libraries late."""
