"""torch_npu.testing, as other projects use it."""

import os
import re
import sys
import types
import unittest

import numpy as np
import pytest
import torch
import torch.distributed as dist
from programs import CHECKOUT, run

from torch_npu.testing import common_distributed, common_utils, decorator, run_ranks, testcase

NAN, INF = float("nan"), float("inf")


def npu(*values, dtype=None):
    return torch.tensor(values, dtype=dtype, device="npu")


def test_the_recipe_in_the_docs_works(tmp_path):
    page = (CHECKOUT / "docs/guides/testing.md").read_text()
    files = re.findall(r"```python\n# (\w+\.py)\n(.*?)```", page, re.DOTALL)
    for name, text in files:
        (tmp_path / name).write_text(text)
    output = run([sys.executable, "-m", "pytest", "-q"], cwd=tmp_path).stdout
    assert "3 passed" in output


def test_a_failing_rank_ends_the_job_and_shows_all_output(monkeypatch):
    def body(me):
        print("rank", me.rank, "of", os.environ["WORLD_SIZE"], os.environ["LATE"], flush=True)
        me.meet("printed")
        assert me.rank == 0, "planted"
        me.wait_for("never")

    monkeypatch.setenv("LATE", "setting")
    with pytest.raises(AssertionError, match=r"(?s)rank 1 ended.*rank 0 of 2 setting.*planted"):
        run_ranks(body, 2, init=False)
    with pytest.raises(ValueError, match="a node for each"):
        run_ranks(body, 3, nodes="ab")


def test_with_comms_makes_and_destroys_the_group(tmp_path):
    def body(me):
        with_comms = common_distributed.with_comms

        class Case:
            world_size, rank, file_name = 2, me.rank, str(tmp_path / "store")

            @with_comms
            def test(self, total):
                total.append(torch.ones(1, device=self.device_type))
                dist.all_reduce(total[0])

        Case().test(total := [])
        return total[0].item(), total[0].device.index, dist.is_initialized()

    assert run_ranks(body, 2, init=False) == [(2, 0, False), (2, 1, False)]


@pytest.mark.parametrize(
    ("agrees", "make"),
    [
        (True, lambda: (npu(1000.0, NAN, INF), np.float32([1000.05, NAN, INF]))),
        (True, lambda: ([npu(0.0), 1.0], [npu(5e-5).cpu(), 1.00001])),
        (True, lambda: (npu(1.0, dtype=torch.half), [1.0009])),
        (True, lambda: (npu(1.0, dtype=torch.bfloat16), npu(1.0, dtype=torch.bfloat16))),
        (True, lambda: (torch.ones(20_000), torch.arange(20_000.0).clamp(max=1))),
        (False, lambda: (torch.ones(5_000), torch.arange(5_000.0).clamp(max=1))),
        (False, lambda: (npu(1.0), npu(1.001))),
        (False, lambda: (npu(1.0), npu(NAN))),
        (False, lambda: (npu(1.0), npu(INF))),
        (False, lambda: (npu(1.0), npu(1))),
        (False, lambda: (npu(1.0), npu(1.0, 1.0))),
        (False, lambda: (npu(True), npu(False))),
        (False, lambda: ([npu(1.0)], [npu(1.0), npu(1.0)])),
    ],
)
def test_assert_rtol_equal(agrees, make):
    for x, y in (make(), make()[::-1]):
        if agrees:
            testcase.TestCase().assertRtolEqual(x, y)
        else:
            with pytest.raises(AssertionError):
                testcase.TestCase().assertRtolEqual(x, y)


def test_assert_equal_looks_inside_containers():
    case = testcase.TestCase()
    case.assertEqual({"a": [npu(1.0), "text", None]}, {"a": [1.000001, "text", None]})
    case.assertEqual(npu(1, 2), npu(1.0, 2.4), 0.5)
    case.assertEqual(npu(1.0).shape, (1,))
    case.assertNotEqual(2**60, 2**60 + 1)
    case.assertNotEqual(npu(2**60), npu(2**60 + 1))
    with pytest.raises(AssertionError, match=r"1 of 2 elements differ, the first at \(1,\).*note"):
        case.assertEqual(npu(1, 2), npu(1, 3), "note")
    with pytest.raises(AssertionError, match="int64"):
        case.assertEqual(npu(1), npu(1.0), exact_dtype=True)
    with pytest.raises(AssertionError, match="equals"):
        case.assertNotEqual(npu(1), 1)


def test_data_is_the_same_on_both_devices(monkeypatch):
    monkeypatch.setenv("SET_NPU_DEVICE", " 2")
    for cpu, device in (
        common_utils.create_common_tensor([np.float16, 29, (30, 2)], 1, 3),
        common_utils.create_dtype_tensor((30, 2), torch.int32, 2, 0, 3, no_zero=True),
    ):
        assert device.device.index == 2 and torch.equal(cpu, device.cpu())
        assert cpu.shape == (30, 2) and 1 <= cpu.min() < cpu.max() <= 3
    with common_utils.freeze_rng_state():
        drawn = torch.rand(2, device="npu")
    assert torch.equal(drawn, torch.rand(2, device="npu"))
    assert list(common_utils.iter_indices(torch.ones(1, 2))) == [(0, 0), (0, 1)]


def test_run_tests_runs_those_of_the_main_module(monkeypatch):
    class Failing(testcase.TestCase):
        def test(self):
            self.assertEqual(npu(1), 2)

    main = types.ModuleType("__main__")
    main.Failing = Failing
    monkeypatch.setitem(sys.modules, "__main__", main)
    monkeypatch.setattr(sys, "argv", ["test.py"])
    with pytest.raises(SystemExit) as ending:
        testcase.run_tests()
    assert ending.value.code == 1


def test_tests_are_repeated_or_skipped():
    ran = []

    @decorator.instantiate_tests
    class Case(testcase.TestCase):
        @common_utils.SupportedDevices(["Ascend910B"])
        @common_distributed.skipIfUnsupportMultiNPU(8)
        @decorator.Dtypes(torch.half, torch.float)
        @decorator.Formats(2)
        def test_runs(self, dtype, npu_format):
            ran.append((dtype, npu_format))

        test_chip = common_utils.SupportedDevices(["Ascend310P"])(lambda self: ran.append("chip"))
        test_count = common_utils.skipIfUnsupportMultiNPU(9)(lambda self: ran.append("count"))
        test_cann = common_utils.SkipIfNotGteCANNVersion("8.1.RC1")(lambda self: ran.append("cann"))

    result = unittest.defaultTestLoader.loadTestsFromTestCase(Case).run(unittest.TestResult())
    assert result.wasSuccessful() and len(result.skipped) == 3
    assert ran == [(torch.half, 2), (torch.float, 2)]
