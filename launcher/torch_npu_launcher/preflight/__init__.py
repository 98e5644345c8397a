"""`--preflight`: tests of every node's devices, and of the links between nodes."""
