"""Checkpoints: all state by logical name, written and read by each rank for its own share."""
