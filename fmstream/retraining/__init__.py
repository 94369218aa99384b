"""Nightly retraining: the ledger, the data checks, the gate and the store."""
