"""Mixtures of experts: fused routing, and experts spread over ranks."""
