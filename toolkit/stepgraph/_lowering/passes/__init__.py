"""The passes that belong to no one op. Importing this registers them."""

from . import assignments, checks, joins, peepholes, rematerialize, repeats

__all__ = ["assignments", "checks", "joins", "peepholes", "rematerialize", "repeats"]
