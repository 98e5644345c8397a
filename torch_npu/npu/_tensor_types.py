"""Legacy constructors such as `torch.npu.FloatTensor`."""

from typing import Any

import torch

from torch_npu.npu._runtime import Device, index_of


class _TensorType(type):
    dtype: torch.dtype

    def __call__(cls, *arguments: Any, device: Device = None) -> torch.Tensor:
        model = torch.empty(0, dtype=cls.dtype, device=torch.device("npu", index_of(device)))
        return model.new(*arguments)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, torch.Tensor) and value.type() == cls.__name__


def _tensor_type(name: str, dtype: torch.dtype) -> _TensorType:
    # Tensor.type() reads the class's name.
    attributes = {"dtype": dtype, "layout": torch.strided, "is_sparse": False, "is_npu": True}
    attributes["__doc__"] = f"Makes and recognises NPU tensors of {dtype}."
    return _TensorType(f"torch.npu.{name}", (), attributes)


BFloat16Tensor = _tensor_type("BFloat16Tensor", torch.bfloat16)
BoolTensor = _tensor_type("BoolTensor", torch.bool)
ByteTensor = _tensor_type("ByteTensor", torch.uint8)
CharTensor = _tensor_type("CharTensor", torch.int8)
DoubleTensor = _tensor_type("DoubleTensor", torch.float64)
FloatTensor = _tensor_type("FloatTensor", torch.float32)
HalfTensor = _tensor_type("HalfTensor", torch.float16)
IntTensor = _tensor_type("IntTensor", torch.int32)
LongTensor = _tensor_type("LongTensor", torch.int64)
ShortTensor = _tensor_type("ShortTensor", torch.int16)
