"""What knows nothing of nodes or rounds."""
