"""Hashed rows for training: their statistics, their spill and their order."""
