"""The ops that are not recorded as they come, and what is recorded for them."""
