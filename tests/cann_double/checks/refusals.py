"""Breaks each kind of rule that a row of the table can have, and reads the reason."""

import ctypes

import pytest
import torch
from calls import call, process, run


def refused(reason, *arguments, **options):
    with pytest.raises(AssertionError):
        run(*arguments, **options)
    process.aclGetRecentErrMsg.restype = ctypes.c_char_p
    text = process.aclGetRecentErrMsg().decode()
    assert reason in text, text


def ones(count):
    return [torch.ones(2) for _ in range(count)]


call("aclInit", None)
call("aclrtSetDevice", 0)
x, index = torch.ones(1, 2, 3), torch.zeros(1, 2, 3, dtype=torch.int64)
run("Muls", x, torch.inf, x)
run("Roll", x, [1], [-1], x)

refused("fp64 is not supported for x", "Roll", x.double(), [1], [0], x.double())
refused("fp16 is not supported for out", "Roll", x, [1], [0], x.half())
refused("bf16 is not supported for self", "VarMean", x.bfloat16(), [0], 0, True, x, x)
refused("x mixes dtypes", "ForeachSqrt", [x, x.half()], [x, x])
refused("int64 is not supported for scalar", "ForeachMulScalarV2", [x], (2,), [x])
refused("has the format ND and not NCL", "AdaptiveAvgPool2d", x, [2, 3], x, formats={})
refused("it needs sorted", "Topk", x, 3, -1, True, False, x, index)
refused("a required argument is null", "Topk", x, 3, -1, True, True, x, None)
run("ForeachSqrt", ones(24), ones(24))
refused("x has 25 members, and may have 24", "ForeachSqrt", ones(25), ones(25))
refused("x has 49 members, and may have 48", "ForeachZeroInplace", ones(49))

# These are found on the stream.
refused("values has the shape [1, 2, 3] and not [1, 2, 2]", "Topk", x, 2, -1, True, True, x, index)
refused("the index -1 is not below 1", "IndexAdd", x, 0, torch.tensor([-1]), x, 1.0, x)
refused("out of bounds", "InplaceIndexCopy", x, 0, torch.tensor([5]), x)
window = [1], [1], [0], [1], False
refused("not below 6", "MaxPool2dWithIndicesBackward", x, x, index.int() + 6, *window, x)
refused("not below 6", "RepeatInterleaveTensor", torch.tensor([10, -5]), 5, index.flatten()[:5])
