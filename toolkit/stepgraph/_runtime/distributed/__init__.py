"""Running on several ranks: process groups, and the checks that the ranks agree."""
