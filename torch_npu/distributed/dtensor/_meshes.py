"""What DTensor remembers of device meshes beyond the life of their groups."""

from torch_npu._torch_private.dtensor import _random
from torch_npu._torch_private.dtensor_debug import _clear_sharding_prop_cache


def forget() -> None:
    """For a process that is about to make new groups, beside processes that had none."""
    _clear_sharding_prop_cache()  # Its results name the old meshes, which equal the new ones.
    _random._rng_tracker = None  # Making it is a collective.
