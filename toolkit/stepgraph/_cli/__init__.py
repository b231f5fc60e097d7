"""The `stepgraph` command. Only commands import torch, so that help and usage errors are quick."""

from .app import app


def main() -> None:
    app(prog_name="stepgraph")
