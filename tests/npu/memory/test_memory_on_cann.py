"""The allocator under a card's rules, which the strict double of CANN enforces."""

import cann_double
import pytest
from programs import run_python

# The double checks each access to device memory. The fork comes before the first use of a device.
PROGRAM = """
    import ctypes, itertools, os, random, pytest, torch

    acl = ctypes.CDLL(os.environ["ASCEND_HOME_PATH"] + "/lib64/libascendcl.so")
    acl.aclrtMemcpy.argtypes = [ctypes.c_void_p, ctypes.c_size_t] * 2 + [ctypes.c_int]
    set_settings = torch.npu.memory._set_allocator_settings

    def allocate(size):
        return torch.empty(size, dtype=torch.uint8, device="npu")

    def write(tensor, mark):
        last = tensor.data_ptr() + tensor.nbytes - 1
        assert acl.aclrtMemcpy(last, 1, bytes([mark]), 1, 1) == 0
        return tensor

    def read(tensor):
        last, mark = tensor.data_ptr() + tensor.nbytes - 1, ctypes.c_uint8()
        assert acl.aclrtMemcpy(ctypes.byref(mark), 1, last, 1, 2) == 0
        return mark.value

    def churn():
        chance, live = random.Random(0), {}
        streams = [torch.npu.default_stream(), torch.npu.Stream()]
        for step in range(250):
            if step % 100 == 0:
                set_settings(f"expandable_segments:{step != 100},segment_size_mb:4")
            if step % 40 == 0:
                torch.npu.empty_cache()
            if len(live) > 12:
                mark = chance.choice(list(live))
                assert read(live.pop(mark)) == mark
            with torch.npu.stream(chance.choice(streams)):
                live[step] = write(allocate(1 << chance.randrange(24)), step)
            spans = sorted((each.data_ptr(), each.nbytes) for each in live.values())
            assert all(start % 64 == 0 for start, _ in spans)
            assert all(a + size + 32 <= b for (a, size), (b, _) in itertools.pairwise(spans))

    def receiver(pipe):
        first, second, event = pipe.recv()
        write(first, read(first) + read(second))
        event.record()
        torch.npu.synchronize()
        del first, second
        pipe.send("done")

    context = torch.multiprocessing.get_context("fork")
    here, there = context.Pipe()
    child = context.Process(target=receiver, args=(there,), daemon=True)
    child.start()
    there.close()

    free = torch.npu.mem_get_info()[0]
    churn()
    if not NO_CACHING:
        with pytest.raises(NotImplementedError, match="expandable_segments:False"):
            here.send(allocate(1))
    set_settings("expandable_segments:False")
    first, event = write(allocate(3), 1), torch.npu.Event(interprocess=True)
    here.send((first, write(allocate(3), 2), event))
    assert here.poll(120) and here.recv() == "done"
    event.synchronize()
    print(read(first))
    child.join(120)
    del first
    torch.npu.empty_cache()
    print(child.exitcode, torch.npu.memory_reserved(), free - torch.npu.mem_get_info()[0])
"""


@pytest.mark.parametrize("no_caching", [0, pytest.param(1, marks=pytest.mark.long)])
def test_blocks_are_padded_pieces_are_whole_and_keys_close_in_order(no_caching):
    env = cann_double.environment(PYTORCH_NO_NPU_MEMORY_CACHING=no_caching)
    outcome = run_python(PROGRAM.replace("NO_CACHING", str(no_caching)), env)
    assert (outcome.stdout, outcome.stderr) == ("3\n0 0 0\n", "")
