"""The parts of `CheckpointFolder`."""
