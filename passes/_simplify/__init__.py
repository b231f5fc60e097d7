"""Rewrites that leave less to compute, or choose a better memory format."""
