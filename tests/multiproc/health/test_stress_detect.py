"""`torch_npu.npu.stress_detect`, inside a job."""

import contextlib
import os
import threading
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist

from torch_npu.health import _stress_detect
from torch_npu.health.checks import _compute, _workloads
from torch_npu.testing import run_ranks


def detect(*arguments, **options):
    """The result, and the text of the warnings."""
    _stress_detect._SECONDS = 0
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = torch.npu.stress_detect(*arguments, **options)
    assert all(each.filename == __file__ for each in caught), [each.message for each in caught]
    return result, "\n".join(str(each.message) for each in caught)


def job(body, size, local=None, **env):
    env = {"LOCAL_WORLD_SIZE": local or size, "TORCH_NPU_FALLBACK_CPU_DISABLE": 1, **env}
    return run_ranks(body, size, env=env)


@pytest.mark.both_drivers
def test_healthy_hardware_passes_and_the_job_goes_on_undisturbed():
    def body(me):
        kept = torch.full((4,), 3.0, device="npu")
        states = torch.get_rng_state(), torch.npu.get_rng_state()
        allocated = torch.npu.memory_allocated()
        with torch.autocast("npu", torch.bfloat16), torch.device("npu"), torch.inference_mode():
            results = [detect(), detect(detect_type="hccs"), detect(" HCCS ")]
        assert all(map(torch.equal, states, (torch.get_rng_state(), torch.npu.get_rng_state())))
        assert torch.npu.memory_allocated() == allocated
        dist.all_reduce(kept)
        assert kept.tolist() == [6] * 4
        return results

    assert job(body, 2) == [[(0, "")] * 3] * 2


def test_only_the_device_with_a_rare_bit_flip_fails_even_in_strict_mode():
    def body(me):
        results = []
        for device in (0, 1):
            torch.npu.set_device(device)
            results.append(detect("aic"))
        return results

    env = {"TORCH_NPU_FAULTS": "bitflip:device=1,rate=0.05", "TORCH_NPU_HOST_STRICT": 1}
    [(healthy, (result, warning))] = run_ranks(body, 1, init=False, env=env)
    assert healthy == (0, "") and result == 2
    assert "on npu:1, wrong results" in warning and "matrix products" in warning


def test_a_bad_link_fails_its_own_node_only():
    def body(me):
        return detect("hccs")

    env = {"LOCAL_WORLD_SIZE": 2, "TORCH_NPU_FAULTS": "bad_link:devices=2-3,rate=0.05"}
    results = run_ranks(body, 4, nodes="aabb", env=env)
    assert [result for result, _ in results] == [0, 0, 2, 2]
    assert "the link between ranks 2 and 3 corrupted" in results[2][1]


def test_a_slow_link_warns_with_its_bandwidth():
    results = job(lambda me: detect("hccs"), 3, TORCH_NPU_FAULTS="slow_link:devices=0-2,factor=20")
    assert len(set(results)) == 1 and results[0][0] == 0
    assert "ranks 0 and 2 carries" in results[0][1] and "GB/s" in results[0][1]


def test_the_workspace_shrinks_and_a_full_device_ends_no_job():
    def body(me):
        results = [detect("aic")] if me.rank == 0 else []
        filling = []
        with contextlib.suppress(torch.OutOfMemoryError):
            while me.rank == 1:
                filling.append(torch.empty(1 << 20, dtype=torch.uint8, device="npu"))
        results += [detect("hccs")] + ([detect("aic")] if me.rank == 1 else [])
        filling.clear()
        torch.npu.empty_cache()
        return [*results, detect("hccs")]

    first, second = job(body, 2, TORCH_NPU_HOST_MEMORY="32MiB")
    assert [result for result, _ in first] == [0, 1, 0] and "rank 1: NPU out of memory" in first[1][
        1
    ]
    assert [result for result, _ in second] == [1, 1, 0] and "out of memory" in second[1][1]


def test_what_cannot_run_gives_1_and_the_reason():
    def body(me):
        results = {"must be 'aic' or 'hccs'": detect("hbm"), "but is None": detect(None)}
        results["init_process_group"] = detect("hccs")
        me.init()
        results["LOCAL_WORLD_SIZE, as torchrun"] = detect("hccs")
        os.environ["LOCAL_WORLD_SIZE"] = "2"
        results["does not divide"] = detect("hccs")
        _stress_detect._DEADLINE = 0.2
        _compute.ComputeCheck.run = lambda *_: threading.Event().wait()
        results["did not finish within 0.2 s"] = detect("aic")
        return results

    for reason, (result, warning) in run_ranks(body, 1, init=False)[0].items():
        assert result == 1 and reason in warning


@pytest.mark.cann_only
def test_the_vendors_codes_give_upstreams_results():
    def body(me):
        results = [detect(kind) for kind in ("aic", "aic", "hccs", "hccs")]
        with pytest.raises(RuntimeError, match=r"(?s)voltage.*ERR00100"):
            detect("hccs")
        return [result for result, _ in results]

    injected = (
        "AmlAicoreDetectOnline=574006@1;AmlAicoreDetectOnline=500000@2;"
        "AmlP2PDetectOnline=574009@1;AmlP2PDetectOnline=500000@2;AmlP2PDetectOnline=574007@3"
    )
    assert job(body, 2, CANN_DOUBLE_INJECT=injected) == [[2, 1, 2, 1]] * 2


@pytest.mark.parametrize("dtype", _workloads.MATRIX_DTYPES)
def test_the_answers_are_exact_in_the_worst_order_of_summation(dtype):
    left, right = _workloads._operands(np.random.default_rng(1), dtype)
    largest_partial_sum = (abs(left) @ abs(right).T).max()
    assert largest_partial_sum <= 2 / torch.finfo(dtype).eps


def test_a_device_that_cannot_tell_numbers_apart_does_not_pass(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "ne", lambda one, other: one.lt(one))
    assert "comparisons of bfloat16 matrix products" in _compute.ComputeCheck().problem()
