"""For a process whose threads stand in for the processes of many machines."""

import ctypes
import gc
import os

_PR_FUTEX_HASH, _PR_FUTEX_HASH_SET_SLOTS = 78, 1


def drop_costs_of_sharing() -> None:
    """Spares the threads that start from now on what only their sharing of a process would cost."""
    gc.disable()  # Each collection would go through the objects of all.
    # Since Linux 6.17 a process has a table of waiters that is sized for its cores.
    ctypes.CDLL(None).prctl(_PR_FUTEX_HASH, _PR_FUTEX_HASH_SET_SLOTS, 1 << 14, 0, 0)
    # Or each reply would take the core from the server that is sending the next.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
