"""Ascend scripts import this to make context parallelism work, which here it already does."""
