"""transfer_to_npu. It patches PyTorch for good, so every test has processes of its own."""

import ctypes
import io
import os
import pickle
import subprocess
import sys
import warnings
import zipfile

import psutil
import pytest
import torch
from programs import CHECKOUT, run, torchrun

from multiproc.harness import run_ranks


def test_a_cuda_and_nccl_script_trains():
    output = run(torchrun(2, CHECKOUT / "tests/multiproc/clients/cuda_script.py")).stdout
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


CUDA, ASCEND = "CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES"
# On the host driver, a device's UUID ends in its physical id.
PRINT_CARDS = """
import torch
devices = [torch.ones(1).cuda(index).device for index in range(torch.cuda.device_count())]
print([int(str(torch.cuda.get_device_properties(each).uuid)[-2:], 16) for each in devices])
"""


def cards():
    uuids = (torch.npu.get_device_properties(each).uuid for each in range(torch.npu.device_count()))
    return [int(str(uuid)[-2:], 16) for uuid in uuids]


def test_cudas_variables_act_until_the_first_use_and_then_in_children():
    def body(me):
        from torch_npu.contrib import transfer_to_npu  # noqa: F401

        def count(chosen):
            os.environ[CUDA] = chosen
            return torch.accelerator.device_count()

        assert torch.accelerator.device_count() == 1
        for chosen, expected in {"": 0, "-1": 0, " 1, 3 ,": 2, "0,2,-1,1": 2, "7,8": 1}.items():
            assert count(chosen) == expected
        with pytest.warns(UserWarning, match="ends at 'x'"):
            assert count("1,x,2") == 1
        with pytest.warns(UserWarning, match="names one twice"):
            assert count("1,1") == 0
        with pytest.raises(ValueError, match="UUID"):
            count("GPU-8932f937")
        del os.environ[CUDA]
        assert torch.cuda.device_count() == 8 and ASCEND not in os.environ
        os.environ[ASCEND] = "2,4,5"
        assert [count(each) for each in ("4", "5,4", "1,2,3,4,5", "")] == [1, 2, 3, 0]
        with pytest.raises(ValueError, match=f"'0,2' and {ASCEND}='2,4,5' name different cards"):
            count("0,2")
        count("4,5")
        del os.environ[ASCEND]
        count("6,3")
        torch.ones(1).cuda()
        assert count("1") == 2 and cards() == [6, 3]
        child = {**os.environ, "TORCH_TRANSFER_TO_NPU": "1"}
        assert subprocess.check_output([sys.executable, "-c", PRINT_CARDS], env=child) == b"[1]\n"

    run_ranks(body, 1, init=False, env={CUDA: "2"})


@pytest.mark.cann_only
def test_cann_is_given_its_own_index_of_a_card():
    def body(me):
        from torch_npu.contrib import transfer_to_npu  # noqa: F401

        (library,) = {
            each.path for each in psutil.Process().memory_maps() if "libascendcl" in each.path
        }
        found, index = [], ctypes.c_int32()
        for device in range(3):
            assert torch.ones(1).cuda(device).item() == 1
            assert ctypes.CDLL(library).aclrtGetDevice(ctypes.byref(index)) == 0
            found.append(index.value)
        return found

    assert run_ranks(body, 1, init=False, env={CUDA: "5,1,3"}) == [[2, 0, 1]]


def test_nccls_variables_act():
    def body(me):
        from torch_npu.contrib import transfer_to_npu  # noqa: F401

        torch.cuda.set_device(me.rank)
        with pytest.raises(Exception, match="'nowhere' matches no interface"):
            me.init("nccl")
            torch.distributed.all_reduce(torch.ones(1).cuda())
        os.environ["HCCL_SOCKET_IFNAME"] = "lo"
        os.environ["NCCL_SOCKET_IFNAME"] = "elsewhere"
        assert os.environ["HCCL_SOCKET_IFNAME"] == "lo"

    run_ranks(body, 2, init=False, nodes="ab", env={"NCCL_SOCKET_IFNAME": "nowhere"})


def test_devices_cannot_be_chosen_after_their_use():
    def body(me):
        torch.ones(1).npu()
        with pytest.raises(RuntimeError, match=f"{CUDA} cannot take effect"):
            from torch_npu.contrib import transfer_to_npu  # noqa: F401
        assert cards() == list(range(8))

    run_ranks(body, 1, init=False, env={CUDA: "2"})


def test_a_malformed_variable_is_refused(monkeypatch):
    from torch_npu import _registration

    monkeypatch.setenv("TORCH_TRANSFER_TO_NPU", "2")
    with pytest.raises(ValueError, match=r"TORCH_TRANSFER_TO_NPU='2'.*0 or 1"):
        _registration.transfer_if_asked()
