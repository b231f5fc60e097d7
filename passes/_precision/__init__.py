"""Mixed precision: casts and the loss scale."""
