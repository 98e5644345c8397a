"""The package as users get it: installed by pip from a git URL, and run away from the checkout."""

import importlib.metadata
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from programs import CHECKOUT, run

TORCH_VERSION = importlib.metadata.version("torch").partition("+")[0]
PROGRAM = "import torch, torch_npu; print(torch.ones(2).npu() + 1, torch_npu._C.__file__)"


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    return subprocess.check_output(
        ["git", *identity, *arguments], cwd=folder, text=True, timeout=60
    )


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """A new environment, in which pip has built the package in isolation and got what it needs."""
    folder = tmp_path_factory.mktemp("packaging")
    clone = folder / "clone"
    for name in git(
        CHECKOUT, "ls-files", "--cached", "--others", "--exclude-standard"
    ).splitlines():
        if (CHECKOUT / name).exists():
            (clone / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, clone / name, follow_symlinks=False)
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Snapshot"]):
        git(clone, *arguments)

    venv.create(root := folder / "environment", with_pip=True)
    run([root / "bin/python", "-m", "pip", "install", f"git+{clone.as_uri()}"], timeout=1500)
    assert list(root.glob(f"lib/python*/site-packages/torch_npu-{TORCH_VERSION}.dist-info"))
    return root


@pytest.mark.long
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("cwd", [None, CHECKOUT], ids=["elsewhere", "in the checkout"])
def test_the_wheel_autoloads_and_computes(environment, cwd):
    output = run([environment / "bin/python", "-c", PROGRAM], cwd=cwd).stdout
    assert output.startswith(f"tensor([2., 2.], device='npu:0') {environment}")


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_the_wheel_installs_the_command(environment):
    command = [environment / "bin/torch-npu", "bench", "--ranks=2", "--sizes=64", "--time-ms=1"]
    assert "all_reduce" in run(command).stdout


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_the_wheel_carries_the_example_that_the_selftest_trains(environment):
    command = [environment / "bin/torch-npu", "selftest", "--ranks=2"]
    assert "training: 2 of 2 passed" in run(command).stdout


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_the_wheel_installs_the_launcher_and_what_cmake_needs(environment, tmp_path):
    (script := tmp_path / "hello.py").write_text("import os; print('rank', os.environ['RANK'])")
    assert "rank 0" in run([environment / "bin/torch_npu_run", script]).stdout
    package = next(environment.glob("lib/python*/site-packages/torch_npu"))
    assert (package / "include/torch_npu/hccl.h").exists()
    cmake = [Path(sys.executable).with_name("cmake"), f"-DCMAKE_PREFIX_PATH={package}/share/cmake"]
    run([*cmake, "-S", CHECKOUT / "examples/cpp_all_reduce", "-B", tmp_path / "build"])


def test_the_metadata_pins_the_torch_of_the_same_version():
    assert importlib.metadata.version("torch-npu") == TORCH_VERSION
    assert f"torch=={TORCH_VERSION}" in importlib.metadata.requires("torch-npu")
