"""Helpers that other Ascend packages import."""
