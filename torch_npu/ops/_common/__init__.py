"""What all operators share: how one is defined, and how its arguments are checked."""
