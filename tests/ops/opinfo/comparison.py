"""Compares a sample of PyTorch's operator database on the device with the CPU, in each form."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import torch_npu

UNINITIALISED = ("empty", "new_empty", "resize")
TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
HALVES = (torch.float16, torch.bfloat16)
# As on CUDA, their second and third results stay in fp32 where the CPU rounds them.
FP32_STATISTICS = ("native_layer_norm", "native_batch_norm", "_native_batch_norm_legit")


class DrawWatcher(TorchDispatchMode):
    """The two devices draw different numbers, so such results compare by size and dtype only."""

    has_drawn = False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        is_seeded = torch.Tag.nondeterministic_seeded in operator.tags
        self.has_drawn |= is_seeded and "flash_attention" not in operator.name()
        return operator(*args, **(kwargs or {}))


def mirror(value, device):
    """The same view of the same bytes, which .to() would not keep."""
    if isinstance(value, torch.device) or (isinstance(value, str) and value == "cpu"):
        return device
    if not isinstance(value, torch.Tensor):
        return value
    if value.layout == torch.strided:
        memory = torch.empty(0, dtype=value.dtype).set_(value.untyped_storage())
        memory = memory.to(device, copy=True)
        twin = memory.as_strided(value.shape, value.stride(), value.storage_offset())
    else:
        twin = value.detach().to(device, copy=True)
    return twin.detach().requires_grad_(value.requires_grad)


def inputs_of(op, sample, device):
    given = (sample.input, sample.args, sample.kwargs)
    first, args, kwargs = tree_map(lambda value: mirror(value, device), given)
    # Its indices belong on the CPU.
    return first, sample.args if op.name == "tensor_split" else args, kwargs


def shares_memory(one, other):
    dense = all(torch.is_tensor(each) and each.layout == torch.strided for each in (one, other))
    return dense and one.untyped_storage() is other.untyped_storage()


def seed_for(root):
    if root.layout != torch.strided:
        return root.detach()
    return torch.linspace(1, 2, root.numel()).view(root.shape).to(root)


def forward_and_backward(op, sample, device):
    first, args, kwargs = inputs = inputs_of(op, sample, device)
    outputs = tree_leaves(op(first, *args, **kwargs))
    leaves = [each for each in tree_leaves(inputs) if getattr(each, "requires_grad", False)]
    roots = [each for each in outputs if getattr(each, "requires_grad", False)]
    if op.name not in ("cpu", "to"):
        outputs += [shares_memory(first, each) for each in outputs]  # Views must be views.
    if op.name == "linalg.eig":
        roots = [root.abs() for root in roots]  # The phase of an eigenvector is arbitrary.
    if leaves and roots:
        outputs += torch.autograd.grad(roots, leaves, list(map(seed_for, roots)), allow_unused=True)
    return outputs


def non_contiguous(op, sample, device):
    return forward_and_backward(op, sample.noncontiguous(), device)


@torch.no_grad()
def in_place(op, sample, device):
    first, args, kwargs = inputs_of(op, sample, device)
    return [op.inplace_variant(first, *args, **kwargs) is first, first]


@torch.no_grad()
def with_out(op, sample, device):
    """Into tensors that fit, and into empty ones that must grow."""
    first, args, kwargs = inputs_of(op, sample, device)
    model = op(first, *args, **kwargs)
    results = []
    for make in (torch.zeros_like, lambda tensor: tensor.new_empty(0)):
        out = make(model) if torch.is_tensor(model) else tuple(map(make, model))
        first, args, kwargs = inputs_of(op, sample, device)
        op(first, *args, **kwargs, out=out)
        results += tree_leaves(out)
    return results


def forms_of(op, sample):
    yield from (forward_and_backward, non_contiguous)
    if op.inplace_variant and not sample.broadcasts_input:
        yield in_place
    if op.supports_out:
        yield with_out


def widened(value):
    if not torch.is_tensor(value) or value.dtype not in HALVES:
        return torch.float32 if isinstance(value, torch.dtype) and value in HALVES else value
    return value.detach().float().requires_grad_(value.requires_grad)


def is_as_exact(ours, theirs, exact):
    """Where terms cancel, kernels that round at other points differ by more than any tolerance.

    So the error may be three times the CPU's, or two roundings of the largest element.
    """
    if not exact.isfinite().all():
        return False
    error, cpu_error = ((each.detach().cpu() - exact).abs().max() for each in (ours, theirs))
    return error <= max(3 * cpu_error, 2 * torch.finfo(ours.dtype).eps * exact.abs().max())


def compare(op, sample, form, dtype):
    """False if the CPU itself cannot run it."""
    try:
        with DrawWatcher() as watcher:
            form(op, sample, "cpu")
        expected = form(op, sample, "cpu")
    except Exception:
        return False
    has_tensors = any(map(torch.is_tensor, tree_leaves((sample.input, sample.args))))
    # Not every factory's samples name a device.
    with contextlib.nullcontext() if has_tensors else torch.device("npu"):
        found = form(op, sample, "npu")
    # The host driver runs the CPU's own kernels.
    rounds_otherwise = dtype in HALVES and torch_npu.driver_name() == "cann"
    for index, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        is_exact = False
        if isinstance(ours, torch.Tensor):
            assert ours.is_npu or op.name in ("cpu", "to"), f"result {index} is on {ours.device}"
            is_statistic = index in ((1, 2, 4, 5) if form is with_out else (1, 2))
            if rounds_otherwise and op.name in FP32_STATISTICS and is_statistic:
                ours = ours.to(theirs.dtype)
            kinds = [(each.shape, each.dtype) for each in (ours, theirs)]
            assert kinds[0] == kinds[1], f"result {index} is {kinds[0]}, not {kinds[1]}"
            is_exact = not ours.is_floating_point() and not ours.is_complex()
        if watcher.has_drawn or op.name.startswith(UNINITIALISED):
            continue
        limit = 0 if is_exact else TOLERANCES.get(dtype, TOLERANCES[torch.float32])
        try:
            torch.testing.assert_close(
                ours, theirs, check_device=False, equal_nan=True, rtol=limit, atol=limit
            )
        except AssertionError as error:
            if rounds_otherwise and torch.is_tensor(ours) and ours.is_floating_point():
                exact = form(op, sample.transform(widened), "cpu")[index]
                if is_as_exact(ours, theirs, exact):
                    continue
            raise AssertionError(f"result {index}: {error}") from None
    return True
