"""`torch.compile` for `npu` tensors. Nobody needs to import it.

`torch_npu._on_demand` loads each part when PyTorch loads the part of its compiler that it extends.
"""
