"""A rank's part in a watched job, whatever its backend. It does not import torch."""
