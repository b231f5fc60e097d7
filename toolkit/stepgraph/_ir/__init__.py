"""The program representation: graphs, types, passes, the verifier and the printer."""
