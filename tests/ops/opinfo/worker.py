"""Goes through PyTorch's operator database for sweep.py, until the device or the process fails.

It names each entry on stderr before it starts, and prints a line of JSON when it has finished.
"""

import collections
import faulthandler
import itertools
import json
import random
import sys

import torch

import torch_npu
from ops.opinfo.comparison import compare, forms_of
from ops.opinfo.sweep import EXIT, MARK, SECONDS_PER_ENTRY


def samples_of(op, dtype, most):
    torch.manual_seed(0)
    has_gradient = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    found = op.sample_inputs("cpu", dtype, requires_grad=has_gradient)
    found = list(itertools.islice(found, 20 * most))
    for sample in found if op.name in ("sort", "argsort") else ():
        # Otherwise any order of equal elements is right.
        if not sample.args and sample.input.unique().numel() < sample.input.numel():
            sample.kwargs["stable"] = True
    return random.Random(0).sample(found, min(most, len(found)))


def device_has_failed():
    try:
        torch.npu.synchronize()
    except RuntimeError:
        return True
    return False


def check_entry(op, dtype, most):
    comparisons, failures, is_supported = collections.Counter(), {}, True
    before = torch_npu.npu.cpu_fallback_counts()
    calls = [(each, form) for each in samples_of(op, dtype, most) for form in forms_of(op, each)]
    for sample, form in calls:
        try:
            if compare(op, sample, form, dtype):
                comparisons[form.__name__] += 1
            torch.npu.synchronize()  # Or a kernel's failure would be laid to a later call.
        except Exception as error:
            if isinstance(error, NotImplementedError) and "no sparse tensors" in str(error):
                is_supported = False
                continue
            failures.setdefault(form.__name__, f"{form.__name__}: {sample.summary()}: {error!r}")
            if device_has_failed():
                break
    after = torch_npu.npu.cpu_fallback_counts()
    return {
        "is_supported": is_supported,
        "comparisons": comparisons,
        "failures": list(failures.values()),
        "fallbacks": [name for name in after if after[name] != before.get(name)],
    }


def main():
    from torch.testing._internal.common_methods_invocations import op_db

    torch.npu.conv.allow_hf32 = False  # It is on by default, and keeps 10 bits.
    job = json.load(sys.stdin)
    dtype = getattr(torch, job["dtype"])
    for op in op_db:
        is_wanted = op.full_name in (job["only"] or [op.full_name])
        if not is_wanted or op.full_name in job["done"] or dtype not in op.supported_dtypes("cpu"):
            continue
        print(f"{MARK}{op.full_name}", file=sys.stderr, flush=True)
        faulthandler.dump_traceback_later(SECONDS_PER_ENTRY, exit=True)
        print(json.dumps([op.full_name, check_entry(op, dtype, job["samples"])]), flush=True)
        if device_has_failed():
            sys.exit("The device has failed.")
    print(f"{MARK}{EXIT}", file=sys.stderr, flush=True)


if __name__ == "__main__":
    main()
