"""The benchmark of collectives. `__main__.py` describes it."""
