"""Captures and replays PyTorch's operator database, beside eager calls, and prints JSON.

The database changes global state when it is imported, so this is a program:
PYTHONPATH=tests python tests/npu/graphs/graph_sweep.py SAMPLES
"""

import itertools
import json
import random
import sys

import torch
from ops.opinfo.comparison import UNINITIALISED, inputs_of
from torch.utils._pytree import tree_leaves, tree_map_only


def forward_and_backward(op, first, args, kwargs):
    outputs = tree_leaves(op(first, *args, **kwargs))
    leaves = [each for each in tensors_in((first, args, kwargs)) if each.requires_grad]
    roots = [each.abs().sum() for each in tensors_in(outputs) if each.requires_grad]
    if leaves and roots:
        outputs += torch.autograd.grad(roots, leaves, allow_unused=True)
    return outputs


@torch.no_grad()
def in_place(op, first, args, kwargs):
    return op.inplace_variant(first, *args, **kwargs)


@torch.no_grad()
def into_empty_out(op, first, args, kwargs):
    model = op(first, *args, **kwargs)
    out = model.new_empty(0) if torch.is_tensor(model) else tuple(x.new_empty(0) for x in model)
    op(first, *args, **kwargs, out=out)
    return out


def tensors_in(value):
    return [each for each in tree_leaves(value) if torch.is_tensor(each) and each.is_npu]


def memory_of(tensor):
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def replays_as_eager(op, sample, form):
    """False if it cannot run at all, or if the capture refuses it."""
    try:
        eager_inputs, inputs = inputs_of(op, sample, "npu"), inputs_of(op, sample, "npu")
        memories = [memory_of(each) for each in tensors_in(inputs)]
        torch.npu.manual_seed(1)
        expected = tensors_in((form(op, *eager_inputs), eager_inputs))
    except Exception:
        return False
    before, graph = [each.clone() for each in memories], torch.npu.NPUGraph()
    try:
        with torch.npu.graph(graph):
            results = tensors_in((form(op, *inputs), inputs))
    except RuntimeError as error:
        if "while a graph is being captured" not in str(error):
            raise
        results = None
    assert all(map(torch.equal, memories, before)), "the capture changed its inputs"
    if results is None:
        return False
    for _ in range(3):
        for each in results:
            if not each._is_zerotensor():
                memory_of(each).fill_(0x55)
        for memory, content in zip(memories, before, strict=True):
            memory.copy_(content)
        torch.npu.manual_seed(1)
        graph.replay()
        pair = tree_map_only(torch.Tensor, torch.Tensor.detach, (results, expected))
        torch.testing.assert_close(*pair, equal_nan=True)
    return True


def sweep(samples):
    from torch.testing._internal import common_methods_invocations as database

    torch.manual_seed = torch.default_generator.manual_seed  # Its wrappers would seed in a capture.
    replayed, failures = set(), {}
    for op in database.op_db:
        if torch.float32 not in op.supported_dtypes("cpu") or op.name.startswith(UNINITIALISED):
            continue
        print(op.full_name, file=sys.stderr, flush=True)  # Names the operator that crashes.
        has_gradient = op.supports_autograd and torch.float32 in op.supported_backward_dtypes("cpu")
        found = op.sample_inputs("cpu", torch.float32, requires_grad=has_gradient)
        found = list(itertools.islice(found, 20 * samples))
        forms = [forward_and_backward]
        forms += [in_place] * bool(op.inplace_variant) + [into_empty_out] * op.supports_out
        for sample in random.Random(0).sample(found, min(samples, len(found))):
            for form in forms:
                if form is in_place and sample.broadcasts_input:
                    continue
                try:
                    if replays_as_eager(op, sample, form):
                        replayed.add(op.full_name)
                except Exception as error:
                    failures[op.full_name] = f"{form.__name__}: {sample.summary()}: {error!r}"
    return {"replayed": len(replayed), "failures": failures}


if __name__ == "__main__":
    print(json.dumps(sweep(int(sys.argv[1])), indent=1))
