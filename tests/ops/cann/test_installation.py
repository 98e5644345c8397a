"""Finding CANN: what is missing is named, and nothing ever falls back to the host driver."""

import cann_double
import pytest
from programs import run, run_python

WITHOUT_A_DEVICE = """
    import pytest, torch, torch_npu
    assert (torch.npu.is_available(), torch.npu.device_count()) == (False, 0)
    assert torch_npu.driver_name() == "cann" and (torch.ones(2) + 1).sum() == 4
    with pytest.raises(RuntimeError) as caught:
        torch.ones(1, device="npu")
    print(caught.value)
"""


def test_an_empty_home(tmp_path):
    error = run_python(WITHOUT_A_DEVICE, {"TORCH_NPU_DRIVER": None, "ASCEND_HOME_PATH": tmp_path})
    assert f"libascendcl.so is not in {tmp_path}/lib64" in error.stdout
    assert "because ASCEND_HOME_PATH is set" in error.stdout


@pytest.mark.parametrize("phrase", ["lacks aclInit", "libascendcl.so could not be loaded"])
def test_a_runtime_that_is_not_one(tmp_path, phrase):
    (tmp_path / "lib64").mkdir()
    library = tmp_path / "lib64" / "libascendcl.so"
    if "lacks" in phrase:
        run(["c++", "-shared", "-x", "c++", "/dev/null", "-o", library])
    else:
        library.write_text("truncated")
    error = run_python(WITHOUT_A_DEVICE, {"TORCH_NPU_DRIVER": "cann", "ASCEND_HOME_PATH": tmp_path})
    assert phrase in error.stdout and str(tmp_path) in error.stdout


def test_a_cann_that_is_too_old():
    error = run_python(WITHOUT_A_DEVICE, cann_double.environment(CANN_DOUBLE_VERSION="7.0.1"))
    assert "version 7.0.1, which is too old" in error.stdout


@pytest.mark.parametrize("home", ["cann", "old-cann", "split-cann"])
def test_each_form_of_the_libraries_works_and_counting_is_safe_before_a_fork(home):
    program = """
        import os, torch, torch_npu
        threads = os.listdir("/proc/self/task")
        assert torch.npu.is_available() and torch.npu.device_count() == 2
        assert os.listdir("/proc/self/task") == threads
        if os.fork():
            os._exit(os.waitstatus_to_exitcode(os.wait()[1]))
        torch.npu.set_device(1)
        torch.npu.set_op_timeout_ms(1500)
        properties = torch.npu.get_device_properties()
        print(properties.name, properties.vector_core_num > 0, (torch.ones(3).npu() * 2).tolist())
    """
    env = cann_double.environment(
        ASCEND_HOME_PATH=cann_double.home().with_name(home), ASCEND_RT_VISIBLE_DEVICES="3,5"
    )
    outcome = run_python(program, env)
    assert outcome.stdout == "Ascend910B1 True [2.0, 2.0, 2.0]\n"
    assert "refused" not in outcome.stderr
