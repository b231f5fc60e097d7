"""Mends what torch computes wrongly. Each has a test that holds it to the right value."""
