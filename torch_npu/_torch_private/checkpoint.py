"""The helpers of `torch.distributed.checkpoint`."""

from torch.distributed._shard.sharded_tensor.api import ShardedTensor
from torch.distributed.checkpoint._nested_dict import flatten_state_dict, unflatten_state_dict
from torch.distributed.checkpoint.api import _wrap_exception
from torch.distributed.checkpoint.utils import _DistWrapper
