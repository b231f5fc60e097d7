"""Fusions of linear layers, norms and losses."""
