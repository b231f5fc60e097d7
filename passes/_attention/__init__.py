"""Recognizes attention, its heads and its mask."""
