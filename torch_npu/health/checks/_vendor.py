"""The vendor's own stress tests. They block for as long as they like, so callers set a deadline.

Each gives "passed", "faulty", or "absent" if the driver has none. One that is there and cannot run
raises NotImplementedError.
"""

import torch

from torch_npu import npu
from torch_npu._C import _health
from torch_npu._C._distributed_c10d import ProcessGroupHCCL
from torch_npu.health.checks._memory import free_bytes, shrink_to_fit

_WORKSPACE_BYTES = 10 << 30


def _workspace() -> torch.UntypedStorage:
    # Unlike a tensor, a storage is never filled, so it costs nothing if there is no test.
    return shrink_to_fit(
        lambda size: torch.UntypedStorage(size, device="npu"), min(_WORKSPACE_BYTES, free_bytes())
    )


def check_cores() -> str:
    """Runs the vendor's test of the current device's cores."""
    workspace = _workspace()
    npu.synchronize()
    return _health.test_cores(npu.current_device(), workspace.data_ptr(), workspace.nbytes())


def check_links(group: ProcessGroupHCCL) -> str:
    """All ranks of the node call this, with a group of just them."""
    workspace = _workspace()
    npu.synchronize()
    return _health.test_links(group, workspace.data_ptr(), workspace.nbytes())
