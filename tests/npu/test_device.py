"""Selecting devices, and what happens with one that does not exist."""

import copy
import io
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from multiproc.harness import run_ranks

import torch_npu


def test_a_tensor_prints_its_device():
    tensor = torch.randn(2, 2).npu()
    assert tensor.is_npu
    assert repr(tensor).endswith("device='npu:0')")


def test_npu_is_the_accelerator():
    assert torch.accelerator.current_accelerator().type == "npu"
    assert torch.accelerator.device_count() == torch.npu.device_count() == 8


@pytest.mark.parametrize("name", [3, np.int64(3), "npu:3", torch.device("npu", 3)], ids=repr)
def test_a_context_selects_and_restores(name):
    with pytest.raises(ZeroDivisionError), torch.npu.device(name):
        assert torch.ones(1, device="npu").device.index == torch.npu.current_device() == 3
        raise ZeroDivisionError
    assert torch.npu.current_device() == 0


def test_some_contexts_select_nothing():
    with torch.npu.device_of(torch.ones(1, device="npu:2")):
        for context in (torch.npu.device(-1), torch.npu.device_of(torch.ones(1))):
            with context:
                torch.npu.set_device(-1)
                assert torch.npu.current_device() == 2


def test_each_thread_has_its_own_device():
    def select():
        first = torch.npu.current_device()
        torch.npu.set_device(torch.npu.device(5))
        return first, torch.npu.current_device()

    with torch.npu.device(1), ThreadPoolExecutor(1) as pool:
        assert pool.submit(select).result() == (0, 5)
        assert torch.npu.current_device() == 1


def test_results_stay_on_the_device_of_their_inputs():
    tensor = torch.ones(2, device="npu:4", requires_grad=True)
    result = (tensor * 2).sum()
    result.backward()
    assert result.device == result.untyped_storage().device == tensor.grad.device == tensor.device
    assert torch.npu.current_device() == 0


def test_saving_and_copying_keep_the_device():
    tensor = torch.arange(4.0, device="npu:1")
    file = io.BytesIO()
    torch.save(tensor, file)
    loaded = torch.load(io.BytesIO(file.getvalue()))
    for twin in (loaded, copy.deepcopy(tensor), pickle.loads(pickle.dumps(tensor))):
        assert torch.equal(twin, tensor)
    assert torch.load(io.BytesIO(file.getvalue()), map_location="npu:2").device.index == 2


@pytest.mark.parametrize("index", [8, 255, 256, "npu:8", "npu:256", 2**32, 2**70])
@pytest.mark.parametrize(
    "name", ["set_device", "synchronize", "Stream", "current_stream", "memory_allocated"]
)
def test_an_index_out_of_range_is_refused(name, index):
    with pytest.raises(RuntimeError, match=r"Invalid device index .* from 0 to 7"):
        getattr(torch.npu, name)(index)
    assert torch.npu.current_device() == 0


@pytest.mark.parametrize("index", [-2, -256, -(2**70)])
def test_a_negative_index_is_refused(index):
    with pytest.raises(RuntimeError, match="Invalid device index -"):
        torch.npu.synchronize(index)


@pytest.mark.parametrize(
    "use",
    [
        lambda device: torch.ones(1, device=device),
        lambda device: torch.ones(1).to(device),
        lambda device: torch.arange(0, device=device),
        torch.Generator,
        torch.Stream,
    ],
)
def test_torch_cannot_use_a_missing_device(use):
    with pytest.raises(RuntimeError, match=r"Invalid device index 8.*TORCH_NPU_HOST_DEVICES"):
        use("npu:8")


@pytest.mark.parametrize("name", ["get_device_name", "get_device_properties", "mem_get_info"])
@pytest.mark.parametrize("index", [8, 256, -2])
def test_queries_refuse_an_index_with_an_assertion_error(name, index):
    with pytest.raises(AssertionError, match=r"(?s)from 0 to 7.*ERR00003"):
        getattr(torch.npu, name)(index)


def test_other_arguments_are_refused():
    with pytest.raises(ValueError, match="Expected an npu device, but got cpu"):
        torch.npu.set_device("cpu")
    with pytest.raises(TypeError, match=r"but got 1\.5"):
        torch.npu.set_device(1.5)


def test_properties_describe_the_machine():
    first, second = torch.npu.get_device_properties(), torch.npu.get_device_properties("npu:1")
    assert (first.name, first.total_memory) == ("Host CPU", torch.npu.mem_get_info()[1])
    assert first.vector_core_num == first.multi_processor_count == len(os.sched_getaffinity(0))
    assert first.uuid != second.uuid and first == torch.npu.get_device_properties(0)
    assert torch.npu.can_device_access_peer(0, 1) and not torch.npu.can_device_access_peer(1, 1)


def test_utilization_sees_a_busy_processor():
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(torch.npu.utilization)
        while not reading.done():
            pass
    assert 0 < reading.result() <= 100 or os.cpu_count() > 64  # One in so many rounds to nothing.


def test_the_capability_is_what_the_user_claims(monkeypatch):
    with pytest.warns(UserWarning, match="TORCH_NPU_DEVICE_CAPABILITY"):
        assert torch.npu.get_device_capability() is None
    monkeypatch.setenv("TORCH_NPU_DEVICE_CAPABILITY", " 8.6 ")
    assert torch.npu.get_device_capability() == (8, 6)
    assert torch.npu.get_device_properties().minor == 6
    monkeypatch.setenv("TORCH_NPU_DEVICE_CAPABILITY", "sm_80")
    with pytest.raises(ValueError, match=r"CAPABILITY='sm_80'.*major\.minor"):
        torch.npu.get_device_capability()


def test_the_accelerator_api_selects_devices_and_streams():
    stream = torch.Stream("npu:2")
    with torch.accelerator.device_index(2), stream:
        assert torch.accelerator.current_device_index() == torch.npu.current_device() == 2
        assert torch.npu.current_stream() == stream
        torch.accelerator.synchronize()
    dtypes = torch.accelerator.get_device_capability()["supported_dtypes"]
    assert torch.bfloat16 in dtypes and torch.qint8 not in dtypes
    assert torch.get_device_module() is torch.npu


@pytest.mark.parametrize("export", [torch.utils.dlpack.to_dlpack, torch.Tensor.detach])
def test_dlpack_shares_the_memory(export):
    tensor = torch.zeros(2, 3, device="npu:1")
    shared = torch.from_dlpack(export(tensor.T))
    shared[2].add_(1)
    assert shared.device == tensor.device and tensor.tolist() == [[0, 0, 1]] * 2
    assert np.from_dlpack(tensor, device="cpu").tolist() == tensor.tolist()


def test_dlpack_copies_when_asked_to():
    tensor = torch.ones(2, device="npu:1")
    copies = [torch.from_dlpack(tensor, copy=True)]
    copies += [torch.from_dlpack(tensor, device=each) for each in ("cpu", "npu:0")]
    copies += [torch.from_dlpack(np.ones(2), device="npu:1")]
    same = torch.from_dlpack(tensor, device="npu:1", copy=False)
    tensor.zero_()
    assert [str(each.device) for each in copies] == ["npu:1", "cpu", "npu:0", "npu:1"]
    assert [each.tolist() for each in copies] == [[1, 1]] * 4 and same.tolist() == [0, 0]


def test_the_users_of_a_storage_are_counted():
    tensor = torch.ones(2, device="npu")
    handle = tensor.untyped_storage()._cdata
    before = torch_npu._C._storage_Use_Count(handle)
    view = tensor[1:]
    assert torch_npu._C._storage_Use_Count(handle) == before + 1
    del view
    assert torch_npu._C._storage_Use_Count(handle) == before


def test_a_model_runs_on_threads_that_never_chose_a_device():
    def body(me):
        model = torch.nn.Linear(32, 32).to("npu:0")
        batches = torch.randn(4, 100, 32)

        def infer(batch):
            return torch.stack([model(row.npu()).cpu() for row in batch])

        with ThreadPoolExecutor(4) as pool:
            threaded = list(pool.map(infer, batches))
        return list(map(torch.equal, threaded, map(infer, batches)))

    assert run_ranks(body, 1, init=False) == [[True] * 4]


@pytest.mark.parametrize("bad", ["4", "four"])
def test_a_rank_whose_device_was_cut_from_the_list_learns_why(bad):
    def body(me):
        with pytest.warns(UserWarning, match=f"ends at '{bad}'"):
            assert torch.npu.device_count() == 3
        try:
            torch.npu.set_device(me.rank)
        except RuntimeError as error:
            return str(error)
        return torch.npu.get_device_properties().uuid.bytes[-1]  # The physical id.

    env = {"TORCH_NPU_HOST_DEVICES": "4", "ASCEND_RT_VISIBLE_DEVICES": f"0,1,3,{bad}"}
    *devices, error = run_ranks(body, 4, env=env, init=False)
    assert devices == [0, 1, 3]
    assert f"ASCEND_RT_VISIBLE_DEVICES='0,1,3,{bad}' ends at '{bad}'" in error
    assert "this process has 3 NPUs" in error
