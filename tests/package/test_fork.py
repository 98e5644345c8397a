import os

import torch
from multiproc.harness import run_ranks
from programs import run_python


def test_a_child_forked_after_use_keeps_the_cpu_and_is_refused_the_device():
    program = """
        import os, sys, pytest, torch
        tensor, pinned = torch.ones(4, device="npu"), torch.ones(4).pin_memory()
        stream = torch.npu.Stream()
        event = stream.record_event()
        tensor.record_stream(stream)
        image, weight = torch.ones(2, 4, 32, 32), torch.ones(4, 4, 3, 3)
        expected = torch.conv2d(image.npu(), weight.npu()).cpu()

        if os.fork() == 0:
            for use in (
                lambda: torch.ones(1, device="npu"), lambda: torch.ones(1, device="npu:1"),
                lambda: tensor + 1, tensor.zero_, tensor.cpu, lambda: tensor.copy_(pinned),
                lambda: tensor.untyped_storage().resize_(64), lambda: torch.npu.set_device(0),
                torch.ones(1).pin_memory, stream.synchronize, event.query, event.recorded_time,
                torch.npu.synchronize, torch.npu.init,
            ):
                with pytest.raises(RuntimeError, match="forked subprocess.*'spawn'"):
                    use()
            assert not torch.npu.is_initialized()
            torch.manual_seed(0)
            torch.npu.empty_cache()
            assert torch.equal(torch.conv2d(image, weight), expected) and pinned.sum() == 4
            del tensor, pinned, event
            sys.exit(0)  # With the interpreter's whole shutdown.
        assert os.wait()[1] == 0

        loader = torch.utils.data.DataLoader(
            pinned, 2, num_workers=1, pin_memory=True, multiprocessing_context="fork"
        )
        print(sum(batch.to("npu", non_blocking=True).sum() for batch in loader).item())
        print(tensor.tolist())
    """
    assert run_python(program).stdout == "4.0\n[1.0, 1.0, 1.0, 1.0]\n"


def test_a_child_forked_before_use_has_the_device():
    program = """
        import os, sys, torch
        assert torch.npu.is_available()
        torch.manual_seed(3)
        if os.fork() == 0:
            print(torch.rand(2, device="npu").tolist())
            sys.exit(0)
        assert os.wait()[1] == 0
        print(torch.rand(2, device="npu").tolist())
    """
    child, parent = run_python(program).stdout.splitlines()
    assert child == parent


def test_reading_properties_is_a_use_that_a_child_is_told_of():
    def body(me):
        assert torch.npu.device_count() == 8 and not torch.npu.is_initialized()
        assert torch.npu.get_device_properties(0).total_memory > 0 and torch.npu.is_initialized()
        if os.fork() == 0:
            try:
                torch.ones(4, device="npu")
            except RuntimeError as error:
                os._exit(7 if "'spawn'" in str(error) else 1)
            os._exit(0)
        return os.waitstatus_to_exitcode(os.wait()[1]), torch.ones(4, device="npu").sum().item()

    assert run_ranks(body, 1, init=False) == [(7, 4)]
