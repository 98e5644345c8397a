"""DTensor's caches. This loads FSDP, which may be what is loading DTensor, so it stands apart."""

from torch.distributed.tensor.debug import _clear_sharding_prop_cache
