"""The Python around the ops: which code runs, what it can reach, and what it is told."""
