"""transfer_to_npu. It patches PyTorch for good, so every test has processes of its own."""

import io
import pickle
import warnings
import zipfile

import pytest
import torch
from programs import CHECKOUT, run, run_python, torchrun

from multiproc.harness import run_ranks


def test_a_cuda_and_nccl_script_trains():
    output = run(torchrun(2, CHECKOUT / "tests/clients/cuda_script.py")).stdout
    rows = [line.split() for line in output.splitlines()]
    assert [row[:2] for row in rows] == [["npu:0", "hccl"]] * 3
    first, last = float(rows[0][2]), float(rows[0][3])
    assert last < 0.7 * first
    for row in rows:
        assert list(map(float, row[2:])) == pytest.approx([first, last], rel=0.02)


def saved_on_a_gpu():
    saved, renamed = io.BytesIO(), io.BytesIO()
    torch.save(torch.ones(1, device="npu:1"), saved)
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(renamed, "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"\5\0\0\0npu:1", b"\6\0\0\0cuda:1"))
    return io.BytesIO(renamed.getvalue())


def made_inside(context):
    with context:
        return torch.zeros(1)


def test_every_way_to_name_cuda_leads_to_the_npu():
    def body(me):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            from torch_npu.contrib import transfer_to_npu  # noqa: F401
        assert [each.category for each in caught] == [ImportWarning] * (me.rank == 0)
        assert (
            torch.cuda.get_device_name(device=0) == torch.cuda.get_device_properties(device=1).name
        )

        torch.cuda.set_device("cuda:1")
        one = torch.ones(1)
        generator = torch.Generator("cuda")
        results = [
            torch.tensor([1], device="cuda"),
            torch.zeros_like(one, device=torch.device("cuda", 1)),
            torch.randn(1, device=1, generator=generator),
            torch.hann_window(2, device="cuda"),
            torch.fft.fftfreq(2, device="cuda"),
            one.new_tensor([1], device="cuda"),
            one.cuda(),
            one.cuda("cuda:1", True),
            one.to("cuda:1", torch.half),
            one.to(device="cuda"),
            one.type("torch.cuda.LongTensor"),
            one.type(torch.cuda.HalfTensor),
            one.untyped_storage().cuda(),
            torch.cuda.FloatTensor([1]),
            torch.nn.Linear(1, 1, device="cuda").weight,
            torch.nn.Linear(1, 1, device="meta").to_empty(device="cuda").weight,
            torch.nn.LSTM(1, 1).cuda()(one.cuda()[None])[0],
            made_inside(torch.device("cuda")),
            torch.load(saved_on_a_gpu()),
            torch.load(saved_on_a_gpu(), "cuda"),
            torch.load(saved_on_a_gpu(), map_location=lambda storage, tag: storage.cuda(1)),
            torch.jit.script(lambda: torch.ones(1, device="cuda"))(),
            torch.compile(lambda x: x + torch.ones(1, device="cuda"), backend="eager")(one.cuda()),
            pickle.loads(pickle.dumps(generator)),
            torch.cuda.Stream("cuda"),
            torch.Stream("cuda"),
        ]
        assert [str(each.device) for each in results] == ["npu:1"] * len(results)
        assert isinstance(torch.default_generator, torch.Generator) and not one.is_cuda
        assert isinstance(torch.cuda.Event(), torch.Event)
        with torch.cuda.amp.autocast():
            assert torch.is_autocast_enabled() and torch.is_autocast_enabled("cuda")
        assert torch.amp.GradScaler().scale(one.cuda()).item() == 65536
        with torch.random.fork_rng([1]):
            drawn = torch.rand(1, device="cuda")
        assert drawn == torch.rand(1, device="cuda")
        count, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, torch.cuda.graph_pool_handle(), None, "thread_local"):
            count += torch.cuda.is_current_stream_capturing()
        graph.replay(), graph.replay()
        assert count.item() == 2

    run_ranks(body, 2, init=False)


def test_a_variable_turns_it_on():
    program = "import torch; print(torch.ones(1).cuda().device)"
    assert run_python(program, {"TORCH_TRANSFER_TO_NPU": "1"}).stdout == "npu:0\n"


def test_a_malformed_variable_is_refused(monkeypatch):
    from torch_npu import _registration

    monkeypatch.setenv("TORCH_TRANSFER_TO_NPU", "2")
    with pytest.raises(ValueError, match=r"TORCH_TRANSFER_TO_NPU='2'.*0 or 1"):
        _registration.transfer_if_asked()
