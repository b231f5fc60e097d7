"""The passes that belong to no one op. Importing this registers them."""

from . import assignments, joins, peepholes, rematerialize, repeats

__all__ = ["assignments", "joins", "peepholes", "rematerialize", "repeats"]
