"""The C++ examples, built against the installed headers and run on both drivers."""

import contextlib
import os
import sys
from pathlib import Path

import cann_double
import pytest
import torch
from programs import CHECKOUT, Program, run, torchrun

from torch_npu.utils import cmake_prefix_path

pytestmark = pytest.mark.long


def build(example, folder):
    env = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "CMAKE_PREFIX_PATH": cmake_prefix_path,
    }
    source = CHECKOUT / "examples" / example
    # The second path is for a torch that is not beside this package.
    torch_path = f"-DCMAKE_PREFIX_PATH={torch.utils.cmake_prefix_path}"
    run(["cmake", "-S", source, "-B", folder, "-G", "Ninja", torch_path], env)
    run(["cmake", "--build", folder], env, timeout=600)
    return folder


@pytest.fixture(scope="module")
def all_reduce(tmp_path_factory):
    return build("cpp_all_reduce", tmp_path_factory.mktemp("build")) / "all_reduce"


@pytest.fixture(scope="module")
def soft_gate(tmp_path_factory):
    return build("custom_operator", tmp_path_factory.mktemp("build")) / "libsoft_gate.so"


@pytest.fixture(params=["host", "cann"])
def driver(request):
    if request.param == "host":
        return {"TORCH_NPU_DRIVER": "host"}
    return cann_double.environment(TORCH_NPU_FALLBACK_CPU_DISABLE=1)


def test_an_all_reduce_without_python(all_reduce, driver, tmp_path):
    assert "python" not in run(["readelf", "--dynamic", all_reduce]).stdout.replace(
        "lib/python", ""
    )
    env = {**driver, "CANN_DOUBLE_LOG": tmp_path / "log"}
    with contextlib.ExitStack() as stack:
        commands = [[all_reduce, rank, 3, tmp_path / "store"] for rank in range(3)]
        programs = [stack.enter_context(Program(command, env)) for command in commands]
        for rank, outcome in enumerate(program.wait() for program in programs):
            expected = f"rank {rank} on {driver['TORCH_NPU_DRIVER']}: sum 6\n"
            assert (outcome.status, outcome.stdout) == (0, expected), str(outcome)
            assert "refused" not in outcome.stderr
    if driver["TORCH_NPU_DRIVER"] == "cann":
        assert [log.read_text().split()[-1] for log in tmp_path.glob("log*")] == ["aclFinalize"] * 3


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        ({"TORCH_NPU_DRIVER": "gpu"}, "TORCH_NPU_DRIVER='gpu' is not valid"),
        ({"TORCH_NPU_DRIVER": None, "RANK_TABLE_FILE": "ranks.json"}, "RANK_TABLE_FILE is set"),
    ],
)
def test_a_program_chooses_its_driver_as_python_does(all_reduce, tmp_path, env, cause):
    outcome = run([all_reduce, 0, 1, tmp_path / "store"], env, check=False)
    assert outcome.status == 1 and cause in outcome.stderr


def test_a_custom_operator_is_sharded_and_compiled(soft_gate, driver):
    script = CHECKOUT / "examples/custom_operator/soft_gate.py"
    outcome = run(torchrun(2, script, soft_gate), driver, timeout=550)
    assert "The result is (Shard(dim=0),), and it and its gradients match" in outcome.stdout
