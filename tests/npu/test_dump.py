"""The operator dump."""

import contextlib
import json
import stat

import pytest
import safetensors.torch
import torch
from programs import SAMPLES

SAMPLE = SAMPLES / "dump-v1.safetensors"


@pytest.fixture
def dumping(tmp_path):
    @contextlib.contextmanager
    def dumping(text=None, **options):
        options = {"dump_path": str(tmp_path / "out put"), "dump_op_switch": "on", **options}
        file = tmp_path / "acl.json"
        file.write_bytes(text or json.dumps({"dump": options}).encode())
        torch.npu.init_dump()
        try:
            torch.npu.set_dump(file)
            yield
        finally:
            torch.npu.finalize_dump()

    return dumping


def dumped(folder):
    return {
        path.name.removesuffix(".safetensors"): safetensors.torch.load_file(path)
        for path in sorted(folder.glob("out put/*/*"))
    }


def as_lists(tensors):
    return {name: tensor.tolist() for name, tensor in tensors.items()}


def test_inputs_are_kept_from_before_the_call_and_outputs_from_after(dumping, tmp_path):
    x = torch.arange(4, device="npu", dtype=torch.bfloat16)
    with dumping(dump_mode="all"):
        x[::2].add_(x[1::2], alpha=2)
    x.neg_()
    (file,) = tmp_path.glob("out put/*/*")
    assert file.name == "00000000.add_.Tensor.safetensors"
    assert as_lists(safetensors.torch.load_file(file)) == {
        "input.self": [0, 2],
        "input.other": [1, 3],
        "input.alpha": 2,
        "output.0": [2, 8],
    }
    assert file.read_bytes() == SAMPLE.read_bytes()
    assert stat.S_IMODE(file.parent.stat().st_mode) == 0o700


def test_backward_casts_and_lists_are_dumped(dumping, tmp_path):
    x = torch.ones(2, device="npu", requires_grad=True)
    with dumping(
        dump_list=[
            {"layer": ["aten.Cos.default", "aten::copy_"]},
            {"layer": ["_foreach_mul_.Scalar"]},
        ]
    ):
        x.sin().sum().backward()
        halves = [x.detach().half()]
        torch._foreach_mul_(halves, 3)
    found = {name.split(".", 1)[1]: tensors for name, tensors in dumped(tmp_path).items()}
    assert set(found) == {"cos", "copy_", "_foreach_mul_.Scalar"}
    assert torch.equal(found["cos"]["output.0"], x.grad.cpu())
    assert as_lists(found["_foreach_mul_.Scalar"]) == {"output.0.0": [3, 3]}


def test_any_dtype_and_layout_is_dumped(dumping, tmp_path):
    number = torch.tensor([1 + 2j], device="npu", dtype=torch.complex128)
    odd, sparse = torch.ones(1).to(torch.float8_e5m2fnuz).npu(), torch.eye(2).npu().to_sparse()
    with dumping(dump_mode="input", dump_list=[{"layer": ["sum", "cat", "neg"]}]):
        number.sum([0]), torch.cat([odd]), -sparse
    first, second, third = map(as_lists, dumped(tmp_path).values())
    assert first == {"input.self": [[1, 2]], "input.dim": [0], "input.keepdim": False}
    assert second["input.tensors.0"] == [odd.view(torch.uint8).tolist()]
    assert third == {"input.self": [[1, 0], [0, 1]]}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_works(dumping, tmp_path, monkeypatch, encoding):
    monkeypatch.chdir(tmp_path)
    text = (
        '{"dump": {\r\n"dump_path": "out put", "dump_list": [{}],\r\n"dump_op_switch": " ON"}}\r\n'
    )
    with dumping(text.encode(encoding)):
        torch.ones(1, device="npu")
    assert list(map(as_lists, dumped(tmp_path).values())) == [{"output.0": [1]}]


def test_a_named_operator_that_runs_as_other_kernels_is_reported(dumping, tmp_path):
    x = torch.ones(2, 2, device="npu")
    with (
        pytest.warns(UserWarning, match=r"nothing was dumped for linear\. "),
        dumping(dump_list=[{"layer": ["linear", "NEG"]}]),
    ):
        torch.nn.functional.linear(x, -x)
    assert list(dumped(tmp_path)) == ["00000000.neg"]


def test_a_dump_that_is_switched_off_says_so(dumping, tmp_path):
    with pytest.warns(UserWarning, match="no operator is dumped"), dumping(dump_op_switch="off"):
        torch.ones(1, device="npu")
    assert not dumped(tmp_path)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"text": b"{'dump': 1}"}, "acl.json: it is not JSON"),
        ({"text": b"[]"}, "Expected `object`, got `array`"),
        ({"text": b"{}"}, "missing required field `dump`"),
        ({"dump_path": ""}, "must name a folder"),
        ({"dump_path": "/dev/null/x"}, "dump folder in /dev/null/x: Not a directory"),
        ({"dump_mode": "both"}, "one of output, input, all"),
        ({"dump_list": {}}, r"Expected `array`, got `object` - at `\$.dump.dump_list`"),
        ({"dump_list": [{"layer": "mm"}]}, r"Expected `array`, got `str` - at .*\.layer`"),
        ({"dump_list": [{"layer": ["mm", "mm, gelu"]}]}, 'not have an operator named "mm, gelu"'),
        ({"dump_step": "0|5"}, 'does not have "dump_step"'),
        ({"dump_data": "stats"}, 'does not have "dump_data": "stats"'),
    ],
)
def test_a_bad_file_is_refused(dumping, options, problem):
    with pytest.raises(RuntimeError, match=problem), dumping(**options):
        pass


def test_the_calls_must_come_in_order(dumping, tmp_path):
    for call in (torch.npu.finalize_dump, lambda: torch.npu.set_dump("acl.json")):
        with pytest.raises(RuntimeError, match=r"Call init_dump\(\) first"):
            call()
    with dumping():
        with pytest.raises(RuntimeError, match=r"Call finalize_dump\(\) first"):
            torch.npu.init_dump()
        with pytest.raises(RuntimeError, match=r"missing\.json: No such file"):
            torch.npu.set_dump(tmp_path / "missing.json")
