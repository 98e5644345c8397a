"""The Prometheus page of the status boards."""
