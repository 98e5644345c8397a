"""Aids for moving programs to the NPU."""
