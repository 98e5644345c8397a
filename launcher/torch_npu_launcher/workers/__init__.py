"""A node's worker processes, and the store at which they find each other."""
