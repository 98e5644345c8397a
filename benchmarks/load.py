"""Other work on the cores, under which a check must not raise a false alarm."""

import contextlib
import multiprocessing
import os
from collections.abc import Iterator


def _compute_and_copy(parent: int) -> None:
    block = bytearray(16 << 20)
    while os.getppid() == parent:
        bytes(block)
        sum(range(100_000))


@contextlib.contextmanager
def busy_loops(count: int) -> Iterator[None]:
    """Keep ``count`` processes computing and copying memory inside the block."""
    context = multiprocessing.get_context("fork")
    loops = [context.Process(target=_compute_and_copy, args=(os.getpid(),)) for _ in range(count)]
    for process in loops:
        process.start()
    try:
        yield
    finally:
        for process in loops:
            process.kill()
            process.join()
