"""A node's status board: the shared memory through which its ranks and its monitor talk."""
