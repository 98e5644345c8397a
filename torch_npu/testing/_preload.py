"""Work that the server does once, so that no rank has to. It must not start the runtime."""

import torch.distributed.fsdp  # noqa: F401

from torch_npu import _C, _driver
from torch_npu._inductor import _dynamo  # noqa: F401  (the first optimizer imports Dynamo)

if _driver.chosen().registers:
    _C.register_operators()
