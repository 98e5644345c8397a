"""From a group of torch.distributed to our backend behind it."""

import torch
import torch.distributed as dist

from torch_npu._C._distributed_c10d import ProcessGroupHCCL


def hccl_backend(group: object) -> ProcessGroupHCCL | None:
    """None if the group does not use hccl, or this rank is not in it."""
    npu = torch.device("npu")
    if not isinstance(group, dist.ProcessGroup) or npu not in group._device_types:
        return None
    backend = group._get_backend(npu)
    backend = getattr(backend, "wrapped_pg", backend)  # Under TORCH_DISTRIBUTED_DEBUG=DETAIL.
    return backend if isinstance(backend, ProcessGroupHCCL) else None
