import os
from pathlib import Path
from unittest import mock

import pytest
import torch
from programs import run_python

from torch_npu import _driver
from torch_npu.cli import _stand_in


def choose(environment, root):
    with mock.patch.dict(os.environ, environment, clear=True):
        return _driver.choose(root)


@pytest.fixture
def machine(tmp_path):
    def with_paths(*paths):
        for path in paths:
            (tmp_path / path).mkdir(parents=True)
        return tmp_path

    return with_paths


@pytest.mark.parametrize("setting", ["", "auto", " Auto "])
def test_a_bare_machine_gets_the_host_driver_and_a_notice(machine, setting):
    choice = choose({"TORCH_NPU_DRIVER": setting, "ASCEND_HOME_PATH": ""}, machine())
    assert choice.name == "host" and "TORCH_NPU_DRIVER=host" in choice.notice


def test_an_explicit_host_wins_and_is_silent(machine):
    choice = choose({"TORCH_NPU_DRIVER": "HOST "}, machine("dev/davinci0", "dev/nvidia0"))
    assert (choice.name, choice.notice, choice.registers) == ("host", "", True)


@pytest.mark.parametrize(
    "name", ["ASCEND_HOME_PATH", "ASCEND_VISIBLE_DEVICES", "RANK_TABLE_FILE", "TORCH_NPU_DRIVER"]
)
def test_a_variable_selects_cann(machine, name):
    choice = choose({name: "cann"}, machine("dev/nvidia0"))
    assert choice.name == "cann" and f"because {name} is" in choice.problem


@pytest.mark.parametrize(
    "path", ["dev/davinci3", "usr/local/Ascend/ascend-toolkit", "usr/local/Ascend/cann-9.0"]
)
def test_a_card_or_a_toolkit_selects_cann(machine, path):
    choice = choose({}, machine(path, "dev/nvidia0"))
    assert choice.name == "cann" and f"{path} exists" in choice.problem


@pytest.mark.parametrize(
    ("paths", "variables", "driver"),
    [
        ([], [], "host"),
        (["dev/davinci0"], [], "cann"),
        (["usr/local/Ascend/cann"], [], "cann"),
        ([], ["ASCEND_TOOLKIT_HOME"], "cann"),
        ([], ["ASCEND_VISIBLE_DEVICES"], "cann"),
        ([], ["RANK_TABLE_FILE"], "cann"),
    ],
)
def test_a_stand_in_is_no_sign_of_a_card_and_hides_none(machine, paths, variables, driver):
    root = machine(*paths)
    _stand_in.write(root / "stand-in")
    environment = {"ASCEND_HOME_PATH": str(root / "stand-in"), **dict.fromkeys(variables, "0")}
    assert choose(environment, root).name == driver


def test_another_vendors_card_is_left_alone(machine):
    choice = choose({}, machine("dev/nvidia0"))
    assert not choice.registers and "nvidia0" in choice.problem


@pytest.mark.parametrize(
    ("build", "path"), [("cuda", "dev/dxg"), ("hip", "dev/kfd"), ("xpu", "dev/dri/renderD128")]
)
def test_a_graphics_node_counts_only_if_torch_could_use_it(machine, monkeypatch, build, path):
    for each in ("cuda", "hip", "xpu"):
        monkeypatch.setattr(torch.version, each, None)
    root = machine(path)
    assert choose({}, root).name == "host"
    monkeypatch.setattr(torch.version, build, "1.0")
    assert not choose({}, root).registers


def test_the_notice_comes_once_at_first_use_on_local_rank_0():
    if choose({}, Path("/")).name != "host":
        pytest.skip("This machine has a card.")
    program = """
        import os, sys, torch
        import torch_npu
        torch.npu.is_available()
        for rank in ("1", "0", ""):
            print("rank", rank, file=sys.stderr, flush=True)
            if os.fork() == 0:
                os.environ["LOCAL_RANK"] = rank
                torch.ones(1, device="npu:0"), torch.ones(1, device="npu:1")
                os._exit(0)
            assert os.wait()[1] == 0
    """
    env = {"TORCH_NPU_DRIVER": None, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    starts = [line[:9] for line in run_python(program, env).stderr.splitlines()]
    assert starts == ["rank 1", "rank 0", "torch_npu", "rank ", "torch_npu"]


def test_an_explicit_host_prints_nothing():
    outcome = run_python(
        "import torch_npu, torch; torch.ones(1).npu(); print(torch_npu.driver_name())"
    )
    assert (outcome.stdout, outcome.stderr) == ("host\n", "")


def test_a_job_meant_for_a_card_never_runs_on_the_cpu():
    program = """
        import pytest, torch, torch_npu
        print(torch_npu.driver_name(), torch.npu.is_available())
        for use in (torch.ones(1).npu, torch.npu.current_device, torch.npu.Stream, torch.npu.init):
            with pytest.raises(RuntimeError, match="RANK_TABLE_FILE is set.*TORCH_NPU_DRIVER=host"):
                use()
        torch.manual_seed(0)
        with torch.profiler.profile() as profile:
            torch.ones((), requires_grad=True).backward()
        assert "aten::ones" in profile.key_averages().table()
        with pytest.raises(RuntimeError, match="RANK_TABLE_FILE is set"):
            torch.npu.synchronize(0)
    """
    env = {"TORCH_NPU_DRIVER": None, "RANK_TABLE_FILE": "ranks.json"}
    assert run_python(program, env).stdout == "cann False\n"


def test_a_malformed_choice_fails_at_first_use():
    program = """
        import pytest, torch, torch_npu
        for use in (torch.ones(1).npu, torch.npu.current_device, torch_npu.driver_name):
            with pytest.raises(RuntimeError, match="DRIVER='cpu' is not valid.*auto, cann or host"):
                use()
        with pytest.warns(UserWarning, match="DRIVER='cpu' is not valid"):
            assert not torch.accelerator.is_available()  # Dynamo asks, for any device.
        with torch.profiler.profile():
            print(torch.ones(2).sum().item())
    """
    assert run_python(program, {"TORCH_NPU_DRIVER": "cpu"}).stdout == "2.0\n"


@pytest.mark.long
@pytest.mark.parametrize("name", ["TORCH_NPU_DRIVER", "TORCH_NPU_HOST_DEVICES"])
def test_a_malformed_setting_lets_cpu_graphs_compile(name):
    program = f"""
        import pytest, torch
        print(torch.compile(lambda x: x @ x)(torch.eye(2)).sum().item())
        with pytest.raises(RuntimeError, match="{name}='bad'"):
            torch.ones(1).npu()
    """
    assert run_python(program, {name: "bad"}).stdout == "2.0\n"


def test_nothing_is_registered_when_another_package_has_the_device_type():
    program = """
        import contextlib, itertools, pytest, torch
        torch.utils.rename_privateuse1_backend("other")
        import torch_npu
        npu = torch_npu.npu
        print(hasattr(torch, "npu"), npu.is_available(), npu.is_initialized())
        for use in (npu.init, npu.current_stream, npu.synchronize, npu.memory_stats):
            with pytest.raises(RuntimeError, match="'other' has taken it"):
                use()
        # Whatever else is called answers or raises. The extension has no driver to ask.
        functions = [each for name in npu.__all__ if callable(each := getattr(npu, name))]
        for function, arguments in itertools.product(functions, [(), (0,)]):
            with contextlib.suppress(Exception):
                function(*arguments)
        with pytest.raises(RuntimeError, match="has not registered its device"):
            torch_npu._C.initialize()
    """
    outcome = run_python(program, {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"})
    assert outcome.stdout == "False False False\n"
