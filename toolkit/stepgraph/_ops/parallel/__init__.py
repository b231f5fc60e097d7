"""The ops of tensor parallelism."""
