"""The loss, and the backward that differentiates it."""
