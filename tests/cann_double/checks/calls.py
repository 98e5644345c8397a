"""Calls the double's operators with tensors of the CPU."""

import ctypes
import itertools
import os
from ctypes import byref, c_double, c_int64, c_void_p

import torch

TYPES = {
    torch.float32: 0, torch.float16: 1, torch.int8: 2, torch.int32: 3, torch.uint8: 4,
    torch.int64: 9, torch.float64: 11, torch.bool: 12, torch.complex64: 16, torch.bfloat16: 27,
}  # fmt: skip
FORMATS = {3: 47, 4: 0, 5: 30}
for library in ("ascendcl", "nnopbase", "opapi"):
    ctypes.CDLL(f"{os.environ['ASCEND_HOME_PATH']}/lib64/lib{library}.so", ctypes.RTLD_GLOBAL)
process = ctypes.CDLL(None)


def call(name, *arguments):
    function = getattr(process, name)
    creates = name.startswith("aclCreate")
    function.restype = c_void_p if creates else ctypes.c_int
    result = function(*(c_int64(it) if isinstance(it, int) else it for it in arguments))
    assert bool(result) == creates, name
    return c_void_p(result)


def integers(values):
    return (c_int64 * len(values))(*values)


def allocate(size):
    call("aclrtMalloc", byref(pointer := c_void_p()), size or 1, 0)
    return pointer


def sizes_of(tensor):
    call(
        "aclGetViewShape", tensor, byref(sizes := ctypes.POINTER(c_int64)()), byref(n := c_int64())
    )
    return sizes[: n.value]


def run(name, *arguments, formats=FORMATS):
    """Python floats and 1-tuples are scalars. Tensors are copied to the device and back.

    Gives the sizes that the descriptor of each tensor has afterwards, lists apart.
    """
    owned, storages = [], []

    def tensor(it):
        size, host = it.untyped_storage().nbytes(), it.untyped_storage().data_ptr()
        storages.append((host, size, device := allocate(size)))
        call("aclrtMemcpy", device, size, host, size, 1)
        view = integers(it.shape), it.dim(), TYPES[it.dtype], integers(it.stride())
        stored = integers([size // it.itemsize])
        layout = formats.get(it.dim(), 2)
        return call("aclCreateTensor", *view, it.storage_offset(), layout, stored, 1, device)

    def scalar(value):
        return call("aclCreateScalar", byref(c_double(value)), 11)

    def convert(it):
        match it:
            case torch.Tensor():
                owned.append(("Tensor", tensor(it)))
            case float(value):
                owned.append(("Scalar", scalar(value)))
            case tuple([value]):
                owned.append(("Scalar", call("aclCreateScalar", byref(c_int64(value)), 9)))
            case [torch.Tensor(), *_]:
                members = (c_void_p * len(it))(*map(tensor, it))
                owned.append(("TensorList", call("aclCreateTensorList", members, len(it))))
            case [float(), *_]:
                members = (c_void_p * len(it))(*map(scalar, it))
                owned.append(("ScalarList", call("aclCreateScalarList", members, len(it))))
            case [bool(), *_]:
                owned.append(("BoolArray", call("aclCreateBoolArray", bytes(it), len(it))))
            case list():
                owned.append(("IntArray", call("aclCreateIntArray", integers(it), len(it))))
            case _:
                return it
        return owned[-1][1]

    size, executor = c_int64(), c_void_p()
    try:
        call(f"aclnn{name}GetWorkspaceSize", *map(convert, arguments), byref(size), byref(executor))
        call(f"aclnn{name}", allocate(size.value), size, executor, None)
        call("aclrtSynchronizeDevice")
        shapes = [sizes_of(handle) for kind, handle in owned if kind == "Tensor"]
    finally:
        for kind, handle in owned:
            call(f"aclDestroy{kind}", handle)
    for host, size, device in storages:
        call("aclrtMemcpy", host, size, device, size, 2)
        call("aclrtFree", device)
    print(name)
    return shapes


class Gives:
    """An output and the value that it must get. `before` makes it an input too."""

    def __init__(self, expected, before=None):
        self.expected = expected.detach()
        self.tensor = torch.full_like(self.expected, 77) if before is None else before.clone()


def check(name, *arguments):
    def given(it):
        return list(map(given, it)) if isinstance(it, list) else getattr(it, "tensor", it)

    run(name, *map(given, arguments))
    groups = [it if isinstance(it, list) else [it] for it in arguments]
    for it in itertools.chain(*groups):
        if isinstance(it, Gives):
            slack = {torch.float16: 8e-3, torch.bfloat16: 6e-2, torch.float32: 2e-5}
            tolerance = slack.get(it.expected.real.dtype, 0)
            torch.testing.assert_close(
                it.tensor, it.expected, rtol=tolerance, atol=tolerance, equal_nan=True
            )


def gradients(function, grad, *inputs):
    inputs = [it.detach().requires_grad_() for it in inputs]
    return [Gives(it) for it in torch.autograd.grad((function(*inputs) * grad).sum(), inputs)]
