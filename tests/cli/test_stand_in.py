import platform
import re
import sys

import pytest
from programs import run

from torch_npu import _driver
from torch_npu.cli import main


def test_a_shell_that_takes_its_output_has_what_frameworks_read(tmp_path):
    folder = tmp_path / "it's a $folder"
    script = f"""
        set -e
        eval "$({sys.executable} -m torch_npu.cli stand-in "$1")"
        npu-smi info -t board -i 1
        cat "$ASCEND_HOME_PATH/{platform.machine()}-linux/ascend_toolkit_install.info"
        echo 'int one() {{ return 1; }}' |
            c++ -x c++ - -shared -o one.so -L"$ASCEND_HOME_PATH/lib64" -lascendcl -ltorch_npu
        {sys.executable} -c 'import ctypes; ctypes.CDLL("./one.so")'
        npu-smi info || echo refused
    """
    output = run(["sh", "-c", script, "sh", folder]).stdout
    assert re.search(r"^Software Version : 25\.3\.rc1\b", output, re.MULTILINE)
    assert re.search(r"^version=8\.3\.rc1\b", output, re.MULTILINE)
    assert "there is no card" in output and output.endswith("refused\n")


def test_it_can_be_repeated(tmp_path, capfd):
    assert [main(["stand-in", str(tmp_path)]) for _ in range(2)] == [0, 0]
    assert capfd.readouterr().out.count(f"export ASCEND_HOME_PATH={tmp_path}\n") == 2


@pytest.mark.parametrize(
    ("name", "cause"),
    [(".", "has other files"), ("a:b", "PATH cannot"), ("mine/x", "cannot write")],
)
def test_an_unfit_folder_is_refused(tmp_path, capfd, name, cause):
    (tmp_path / "mine").write_text("kept")
    assert main(["stand-in", str(tmp_path / name)]) != 0
    output = capfd.readouterr()
    assert cause in output.err and not output.out
    assert [each.read_text() for each in tmp_path.iterdir()] == ["kept"]


def test_it_does_nothing_where_there_is_a_card(tmp_path, capfd, monkeypatch):
    (tmp_path / "dev/davinci0").mkdir(parents=True)
    monkeypatch.delenv("TORCH_NPU_DRIVER")
    monkeypatch.setattr(_driver, "chosen", lambda: _driver.choose(tmp_path))
    assert main(["stand-in", str(tmp_path / "new")]) == 0
    output = capfd.readouterr()
    assert "davinci0 exists" in output.err and not output.out and not (tmp_path / "new").exists()


@pytest.mark.cann_only
def test_the_cann_driver_looks_past_it(tmp_path):
    script = f"""
        export ASCEND_TOOLKIT_HOME="$ASCEND_HOME_PATH"
        eval "$(TORCH_NPU_DRIVER=host {sys.executable} -m torch_npu.cli stand-in here)"
        echo "$ASCEND_HOME_PATH"
        {sys.executable} -m torch_npu.cli info
    """
    output = run(["sh", "-c", script], {"TORCH_NPU_DRIVER": None}, cwd=tmp_path).stdout
    assert re.match(rf"{tmp_path}/here\ndriver +cann\n", output) and "stand-in" not in output
