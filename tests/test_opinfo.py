"""PyTorch's operator database, on the device against the CPU, forward and backward.

The database changes global state when it is imported, so this file runs itself as a program.
"""

import itertools
import random
import sys

import pytest
import torch
from programs import run
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

LEFT_OUT = (
    "jiterator",  # CUDA only.
    "sparse.",  # NPU tensors are dense.
    "to_sparse",
)
UNINITIALISED = ("empty", "new_empty", "resize")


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
    memory = torch.empty(0, dtype=value.dtype).set_(value.untyped_storage()).to(device, copy=True)
    twin = memory.as_strided(value.shape, value.stride(), value.storage_offset())
    return twin.detach().requires_grad_(value.requires_grad)


def evaluate(op, sample, device):
    given = (sample.input, sample.args, sample.kwargs)
    first, args, kwargs = inputs = tree_map(lambda value: mirror(value, device), given)
    if op.name == "tensor_split":
        args = sample.args  # Its indices belong on the CPU.
    outputs = tree_leaves(op(first, *args, **kwargs))
    leaves = [each for each in tree_leaves(inputs) if getattr(each, "requires_grad", False)]
    roots = [each for each in outputs if getattr(each, "requires_grad", False)]
    if op.name == "linalg.eig":
        roots = [root.abs() for root in roots]  # The phase of an eigenvector is arbitrary.
    if leaves and roots:
        seeds = [torch.linspace(1, 2, root.numel()).view(root.shape).to(root) for root in roots]
        outputs += torch.autograd.grad(roots, leaves, seeds, allow_unused=True)
    return outputs


def compare(op, sample):
    with DrawWatcher() as watcher:
        evaluate(op, sample, "cpu")
    has_tensors = any(map(torch.is_tensor, tree_leaves((sample.input, sample.args))))
    for ours, theirs in zip(evaluate(op, sample, "npu"), evaluate(op, sample, "cpu"), strict=True):
        if isinstance(ours, torch.Tensor):
            assert ours.is_npu or op.name in ("cpu", "to") or not has_tensors
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if not watcher.has_drawn and not op.name.startswith(UNINITIALISED):
            torch.testing.assert_close(
                ours, theirs, check_device=False, equal_nan=True, rtol=1e-4, atol=1e-4
            )


def sweep(samples):
    from torch.testing._internal.common_methods_invocations import op_db

    compared = failed = 0
    for op in op_db:
        if torch.float32 not in op.supported_dtypes("cpu") or op.full_name.startswith(LEFT_OUT):
            continue
        print(op.full_name, file=sys.stderr, flush=True)  # Names the operator that crashes.
        torch.manual_seed(0)
        found = op.sample_inputs("cpu", torch.float32, requires_grad=op.supports_autograd)
        found = list(itertools.islice(found, 20 * samples))
        for sample in random.Random(0).sample(found, min(samples, len(found))):
            compared += 1
            try:
                compare(op, sample)
            except Exception as error:
                failed += 1
                print(f"{op.full_name}: {sample.summary()}: {error!r}")
    print(f"{compared} samples, {failed} failed")


@pytest.mark.parametrize("samples", [2, pytest.param(100, marks=pytest.mark.long)])
def test_every_operator_follows_the_cpu(samples):
    report = run([sys.executable, "-Wignore", __file__, samples]).stdout
    assert report.endswith(" samples, 0 failed\n"), report
    assert int(report.split()[-4]) > 1000


if __name__ == "__main__":
    sweep(int(sys.argv[1]))
