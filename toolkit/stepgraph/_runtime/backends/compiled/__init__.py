"""The compiled back end: trace the interpreter, cut, compile with Inductor, capture."""
