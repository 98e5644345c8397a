"""`torch.npu.set_op_timeout_ms` as an operator, which a compiled graph keeps."""

import torch

from torch_npu.npu import set_op_timeout_ms

_library = torch.library.Library("npu", "FRAGMENT")
_library.define("set_op_timeout_ms(int timeout) -> ()")
_library.impl("set_op_timeout_ms", set_op_timeout_ms, "CompositeExplicitAutograd")
torch.library.register_fake("npu::set_op_timeout_ms", lambda timeout: None, lib=_library)
torch.fx.node.has_side_effect(torch.ops.npu.set_op_timeout_ms.default)
