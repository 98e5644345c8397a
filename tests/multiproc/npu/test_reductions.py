"""Tensors that are shared by hand, as a trainer gives its weights to an inference engine."""

import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from programs import run_python
from torch.multiprocessing.reductions import reduce_tensor

from multiproc.harness import run_ranks
from torch_npu.multiprocessing import reductions

pytestmark = pytest.mark.both_drivers


def collected():
    torch.npu.synchronize()
    torch.npu.ipc_collect()
    return torch.npu.memory_allocated()


def test_a_small_handle_in_cudas_order_shows_the_senders_later_writes():
    def body(me):
        if me.rank == 1:
            torch.npu.set_device(1)
            weights = torch.zeros(512, 512, device="npu")
            message = pickle.dumps(reduce_tensor(weights[1:].t()))
            assert len(message) < 1000
            me.store.set("weights", message)
            me.wait_for("received")
            weights.fill_(3)
            torch.npu.synchronize()
            me.announce("written")
            me.wait_for("let go")
            del weights
            return collected()
        rebuild, arguments = pickle.loads(me.store.get("weights"))
        assert rebuild is reductions.rebuild_npu_tensor and len(arguments) == 15
        assert arguments[:4] == (torch.Tensor, (512, 511), (1, 512), 512)
        assert (*arguments[5:7], arguments[8], arguments[10]) == (torch.float32, 1, 1 << 20, False)
        # An engine that sees other devices has another index for the same card.
        weights = rebuild(*arguments[:6], 0, *arguments[7:])
        assert weights.device == torch.device("npu:0") and weights.sum().item() == 0
        with pytest.raises(RuntimeError, match="on another device already"):
            rebuild(*arguments)
        me.announce("received")
        me.wait_for("written")
        assert weights.sum().item() == 3 * 512 * 511
        del weights
        collected()
        me.announce("let go")

    assert run_ranks(body, 2, init=False)[1] == 0


def test_a_storage_is_shared_and_a_message_is_declined():
    def body(me):
        if me.rank == 0:
            taken, declined = (torch.full((2,), each, device="npu") for each in (4.0, 5.0))
            messages = (
                taken.untyped_storage()._share_npu_(),
                declined._typed_storage()._share_npu_(),
            )
            me.store.set("messages", pickle.dumps(messages))
            me.store.set("storage", bytes(ForkingPickler.dumps(taken.untyped_storage())))
            del taken, declined
            me.wait_for("done")
            return collected()
        taken, declined = pickle.loads(me.store.get("messages"))
        storage = torch.UntypedStorage._new_shared_npu(*taken)
        assert pickle.loads(me.store.get("storage")) is storage
        assert torch.empty(0, device="npu:0").set_(storage).tolist() == [4, 4]
        torch.TypedStorage._release_ipc_counter_npu(*declined[4:6], device=declined[0])
        del storage
        collected()
        me.announce("done")

    assert run_ranks(body, 2, init=False)[0] == 0


@pytest.mark.filterwarnings("ignore:.*falls back to the CPU")
def test_each_kind_of_tensor_comes_back_as_it_was():
    values = torch.tensor([1 + 2j, 3 - 4j]).to("npu")
    weight = torch.nn.Parameter(torch.ones(2, device="npu"))
    for tensor in (values.conj(), values.conj().imag, weight, values[:0].clone(), torch.ones(2)):
        rebuild, arguments = pickle.loads(pickle.dumps(reductions.reduce_tensor(tensor)))
        rebuilt = rebuild(*arguments)
        assert type(rebuilt) is type(tensor) and rebuilt.requires_grad == tensor.requires_grad
        assert rebuilt.device == tensor.device and torch.equal(rebuilt.cpu(), tensor.cpu())
    with pytest.raises(RuntimeError, match="non-leaf"):
        reduce_tensor(weight * 2)
    with pytest.raises(RuntimeError, match="needs an NPU storage"):
        torch.ones(1).untyped_storage()._share_npu_()


@pytest.mark.host_only
def test_pytorchs_function_is_right_even_if_it_was_imported_first():
    program = """
        from torch.multiprocessing.reductions import reduce_tensor
        import torch, torch_npu
        print(reduce_tensor(torch.ones(1, device="npu"))[0].__name__)
    """
    outcome = run_python(program, {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"})
    assert outcome.stdout == "rebuild_npu_tensor\n"


def test_a_graph_reads_a_received_tensor_until_that_is_deleted():
    def body(me):
        if me.rank == 0:
            weights = torch.ones(2, device="npu")
            me.store.set("weights", bytes(ForkingPickler.dumps(weights)))
        else:
            weights, graph = pickle.loads(me.store.get("weights")), torch.npu.NPUGraph()
            with torch.npu.graph(graph):
                result = weights * 2
            graph.replay()
            assert result.tolist() == [2, 2]
            del weights
            with pytest.raises(RuntimeError, match="has been freed"):
                graph.replay()
        me.meet("done")

    run_ranks(body, 2, init=False)
