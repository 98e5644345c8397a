"""Ring attention."""

from torch.distributed.tensor.experimental._context_parallel import _attention as ring
