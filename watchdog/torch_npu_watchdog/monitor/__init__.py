"""The one process of a node that watches its ranks, and talks with the other nodes'."""
