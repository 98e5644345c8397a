"""`torch-npu-watchdog` by itself, in environments of its own beside other people's packages."""

import shutil

import beside
import cann_double
import pytest
from multiproc.verdicts import gist, incidents
from programs import CHECKOUT, free_port, run

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]

JOB = CHECKOUT / "tests/watchdog/job_with_a_fault.py"
# What is installed first, where the watchdog then comes from, and the backend.
ENVIRONMENTS = {
    "oldest": (["torch==2.6.0"], "wheel", "gloo"),
    "newest": (["torch==2.16.0"], "git", "gloo"),
    "huawei": (beside.HUAWEI, "git", "hccl"),
}


@pytest.fixture(scope="module", params=ENVIRONMENTS)
def environment(request, tmp_path_factory):
    """Gives its `bin` folder, the backend and the variables. The next run uses it again."""
    packages, source, backend = ENVIRONMENTS[request.param]
    tools, scratch = beside.install(request.param, packages), tmp_path_factory.mktemp("source")
    pip, no_compiler = [tools / "python", "-m", "pip"], {"CC": "false", "CXX": "false"}
    run([*pip, "uninstall", "--yes", "torch-npu-watchdog"])
    shutil.copytree(CHECKOUT / "watchdog", scratch / "watchdog")
    if source == "wheel":
        run([*pip, "wheel", "--no-deps", "--wheel-dir", scratch, scratch / "watchdog"], no_compiler)
        (target,) = scratch.glob("*-py3-none-any.whl")
    else:
        git = ["git", "-C", scratch, "-c", "user.name=test", "-c", "user.email=test@localhost"]
        for command in ["init"], ["add", "."], ["commit", "--message=watchdog"]:
            run([*git, *command])
        target = f"git+file://{scratch}#subdirectory=watchdog"
    run([*pip, "install", target], no_compiler)
    env = {"TORCH_NPU_WATCHDOG": "all", "TORCH_NPU_DRIVER": None}
    if backend == "hccl":
        env = cann_double.huawei_environment(CANN_DOUBLE_UNCHECKED=1) | env
    return tools, backend, env


def drill(environment, tmp_path, fault, **more):
    tools, backend, env = environment
    launcher = [tools / "torchrun", "--nproc_per_node=3", f"--master-port={free_port()}"]
    env = env | {"TORCH_NPU_INCIDENT_DIR": tmp_path, **more}
    return run([*launcher, "--master-addr=127.0.0.1", JOB, backend, fault], env, check=False)


def test_a_healthy_job_is_left_alone(environment, tmp_path):
    outcome = drill(environment, tmp_path, "none", TORCH_HCCL_STALL_WARN_SEC=1.2)
    # Ranks that start far apart are rightly called late.
    wrong = [each for each in incidents(tmp_path) if "the creation of" not in each["summary"]]
    assert outcome.status == 0 and not wrong, str(outcome)


@pytest.mark.parametrize("fault", ["dead", "mismatch", "completed", "stalled"])
def test_the_last_line_names_the_culprit_and_explain_repeats_it(environment, tmp_path, fault):
    outcome = drill(environment, tmp_path, fault)
    expected = fault.replace("completed", "mismatch"), [1]
    assert outcome.status == 1 and gist(outcome.stderr.splitlines()[-1]) == expected, str(outcome)
    explained = run([environment[0] / "torch-npu-watchdog", "explain", tmp_path])
    assert gist(explained.stdout) == expected


def test_a_straggler_is_named_and_ends_nothing(environment, tmp_path):
    assert drill(environment, tmp_path, "straggler").status == 0
    assert [gist(each["summary"]) for each in incidents(tmp_path)] == [("straggler", [1])]


def test_unset_it_does_nothing_and_it_brings_no_torch_npu(environment):
    tools, backend, env = environment
    code = f"""if True:
        import importlib.util, sys, torch
        assert not hasattr(torch.distributed.destroy_process_group, "is_watched")
        assert "msgspec" not in sys.modules
        assert bool(importlib.util.find_spec("torch_npu")) == {backend == "hccl"}
    """
    run([tools / "python", "-c", code], env | {"TORCH_NPU_WATCHDOG": None})
