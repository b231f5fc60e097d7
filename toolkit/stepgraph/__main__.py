"""`python -m stepgraph`, which is how torchrun starts the command."""

from stepgraph._cli import main

if __name__ == "__main__":
    main()
