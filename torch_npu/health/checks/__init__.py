"""Tests of the current device and of its links, and the rules that judge their results."""
