"""`CheckpointFolder`, `MemoryCheckpoint` and their parts."""
