"""Work that the server does once, so that no rank has to. It must not start the runtime."""

import torch._dynamo  # The first optimizer imports it.
import torch.distributed.fsdp  # noqa: F401

from torch_npu import _C, _driver

if _driver.chosen().registers:
    _C.register_operators()
