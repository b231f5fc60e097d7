"""The optimizers, and their fusion into flat, sharded updates."""
