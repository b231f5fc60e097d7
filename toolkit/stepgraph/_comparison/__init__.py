"""`sg.compare`: shows that a program equals its baseline, or names the pass that broke it."""
