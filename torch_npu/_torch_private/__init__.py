"""Every private name that this project imports from PyTorch, which any release may move.

This file has what `import torch` loads anyway. Each part that PyTorch loads later has a module.

`torch_npu._on_demand` imports our extension of such a part as soon as PyTorch has loaded the part.
So `dynamo`, `inductor_config`, `dtensor` and `context_parallel` are for those extensions alone: any
other importer would leave the extension a module that is only half loaded.
"""

from torch._C import (
    DispatchKey,
    _construct_storage_from_data_pointer,
    _DisableAutocast,
    _dispatch_get_all_op_names,
    _get_privateuse1_backend_name,
    _jit_get_all_schemas,
    _override_stale_capture_stream,
    _set_conj,
    _set_neg,
    _storage_Use_Count,
)
from torch._C._autograd import DeviceType
from torch._C._distributed_c10d import (
    AllgatherOptions,
    FileStore,
    HashStore,
    PrefixStore,
    ReduceScatterOptions,
    Store,
    TCPStore,
    _DistributedBackendOptions,
)
from torch._C._dynamo.guards import _reinterpret_tensor  # type: ignore[attr-defined]
from torch._C._profiler import _ExperimentalConfig
from torch._library.autograd import Info, make_autograd_impl
from torch._library.utils import fill_defaults, lookup_op
from torch._ops import (
    _HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS,
    OpOverload,
    _higher_order_ops,
)
from torch._prims_common import (
    compute_required_storage_length,
    is_non_overlapping_and_dense_or_false,
    make_contiguous_strides_for,
)
from torch.nn.modules._functions import SyncBatchNorm
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import (
    TreeSpec,
    tree_flatten,
    tree_leaves,
    tree_map,
    tree_map_only,
    tree_unflatten,
    treespec_pprint,
)
