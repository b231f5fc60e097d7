"""Measurements of stepgraph beside stock PyTorch. Run `python -m benchmarks.run`."""
