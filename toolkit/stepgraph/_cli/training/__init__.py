"""`stepgraph train`."""
