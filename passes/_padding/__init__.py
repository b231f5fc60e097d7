"""Skipping the tokens that cannot affect a run."""
