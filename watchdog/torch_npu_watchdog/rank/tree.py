"""The tree along which a job's ranks speak for each other. rank_tree.h has the same one.

Written in base 8, a rank's parent is the rank with its lowest digit that is not 0 set to 0. So each
rank speaks for a run of ranks from itself on, and with 8 on a node the first speaks for it.
"""

_RADIX = 8


def parent(rank: int) -> int:
    """Not of rank 0."""
    return rank - rank % (_RADIX * _stride(rank))


def span(rank: int, size: int) -> int:
    """How many ranks it speaks for, itself included."""
    return min(_stride(rank), size - rank) if rank else size


def levels(rank: int, size: int) -> list[range]:
    """Its children in ascending order, with those of equal height together."""
    found, step, count = [], 1, span(rank, size)
    while step < count:
        found.append(range(rank + step, rank + min(_RADIX * step, count), step))
        step *= _RADIX
    return found


def children(rank: int, size: int) -> list[int]:
    """In ascending order."""
    return [child for level in levels(rank, size) for child in level]


def _stride(rank: int) -> int:
    step = 1
    while rank % (_RADIX * step) == 0:
        step *= _RADIX
    return step
