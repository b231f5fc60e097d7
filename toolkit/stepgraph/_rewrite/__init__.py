"""Programs and their rewriting: drafts, patterns, passes and the driver that runs them."""
