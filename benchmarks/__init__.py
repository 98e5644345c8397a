"""Run each from the checkout's root, as in `python -m benchmarks.watchdog.drills`."""
