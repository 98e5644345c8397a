"""Compares PyTorch's operator database on the device with the CPU, and prints the result as JSON.

The database changes global state when it is imported, so this is a program:
python tests/ops/host/opinfo_sweep.py SAMPLES DTYPE...
"""

import collections
import itertools
import json
import random
import sys

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

UNINITIALISED = ("empty", "new_empty", "resize")
TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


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


def compare(op, sample, form, tolerance):
    """False if the CPU itself cannot run it."""
    try:
        with DrawWatcher() as watcher:
            form(op, sample, "cpu")
        expected = form(op, sample, "cpu")
    except Exception:
        return False
    has_tensors = any(map(torch.is_tensor, tree_leaves((sample.input, sample.args))))
    for ours, theirs in zip(form(op, sample, "npu"), expected, strict=True):
        if isinstance(ours, torch.Tensor):
            assert ours.is_npu or op.name in ("cpu", "to") or not has_tensors
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if not watcher.has_drawn and not op.name.startswith(UNINITIALISED):
            torch.testing.assert_close(
                ours, theirs, check_device=False, equal_nan=True, rtol=tolerance, atol=tolerance
            )
    return True


def sweep(samples, dtype):
    from torch.testing._internal.common_methods_invocations import op_db

    counts, compared, failures = collections.Counter(), set(), {}
    for op in op_db:
        if dtype not in op.supported_dtypes("cpu"):
            continue
        print(op.full_name, file=sys.stderr, flush=True)  # Names the operator that crashes.
        torch.manual_seed(0)
        has_gradient = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
        found = op.sample_inputs("cpu", dtype, requires_grad=has_gradient)
        found = list(itertools.islice(found, 20 * samples))
        for sample in random.Random(0).sample(found, min(samples, len(found))):
            for form in forms_of(op, sample):
                try:
                    if not compare(op, sample, form, TOLERANCES[dtype]):
                        continue
                except Exception as error:
                    failures[op.full_name] = f"{form.__name__}: {sample.summary()}: {error!r}"
                counts[form.__name__] += 1
                compared.add(op.full_name)
    return {"entries": len(compared), "comparisons": counts, "failures": failures}


if __name__ == "__main__":
    results = {name: sweep(int(sys.argv[1]), getattr(torch, name)) for name in sys.argv[2:]}
    print(json.dumps(results, indent=1))
