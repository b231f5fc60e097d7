"""Exports a PyTorch model as a program."""
