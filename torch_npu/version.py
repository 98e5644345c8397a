"""The version, which is that of the torch this package is built against."""

__version__ = "2.13.0"
