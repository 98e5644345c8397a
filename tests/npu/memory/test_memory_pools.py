"""Private pools, pluggable allocators, and memory for other libraries."""

import ctypes
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from multiproc.harness import run_ranks

from npu.memory.allocations import MIB, allocate, in_fresh_process, set_settings

pytestmark = pytest.mark.usefixtures("empty_device")

COUNTING_ALLOCATOR = """
#include <stdlib.h>
long held, last_device;
void* take(size_t size, int device, void* stream) {
  if (size > 100 << 20 || !stream) return NULL;
  held += size;
  last_device = device;
  return aligned_alloc(512, size);
}
void give(void* memory, size_t size, int device, void* stream) {
  held -= size;
  free(memory);
}
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("allocator") / "counting.so"
    compiler = [os.environ.get("CC", "cc"), "-shared", "-fPIC", "-xc", "-", "-o", path]
    subprocess.run(compiler, input=COUNTING_ALLOCATOR, text=True, check=True, timeout=120)
    return path


def read(library, name):
    return ctypes.c_long.in_dll(ctypes.CDLL(library), name).value


def lies_in(pool, tensor):
    return any(
        0 <= tensor.data_ptr() - each["address"] < each["total_size"] for each in pool.snapshot()
    )


@pytest.mark.parametrize("expandable", [False, True])
def test_a_pool_keeps_its_memory_to_itself_for_as_long_as_it_exists(expandable):
    set_settings(f"expandable_segments:{expandable}")
    pool = torch.npu.MemPool()
    with torch.npu.use_mem_pool(pool):
        assert pool.use_count() == 2
        address = allocate(40 * MIB).data_ptr()
        output = torch.ones(4, device="npu") * 2
    assert pool.use_count() == 1 and lies_in(pool, output)
    assert not lies_in(pool, allocate(40 * MIB))
    torch.npu.empty_cache()
    assert torch.npu.memory_reserved() == 42 * MIB
    with torch.npu.use_mem_pool(pool):
        assert allocate(40 * MIB).data_ptr() == address
    del pool
    assert torch.npu.memory_reserved() == 2 * MIB and output.tolist() == [2] * 4
    del output
    torch.npu.empty_cache()
    assert torch.npu.memory_reserved() == 0


def test_a_pool_serves_one_thread_on_one_device_and_the_innermost_wins():
    outer, inner = torch.npu.MemPool(), torch.npu.MemPool()
    assert outer.id != inner.id
    with torch.npu.use_mem_pool(outer), ThreadPoolExecutor() as threads:
        with pytest.raises(KeyError), torch.npu.use_mem_pool(inner, "npu:7"):
            assert lies_in(inner, allocate(1))
            raise KeyError
        assert lies_in(outer, allocate(1))
        assert not lies_in(outer, torch.ones(1, device="npu:6"))
        assert not lies_in(outer, threads.submit(torch.ones, 1, device="npu:7").result())


@pytest.mark.parametrize("lends", [False, True])
def test_a_pool_can_lend_its_memory_to_avoid_running_out(lends):
    torch.npu.set_per_process_memory_fraction(41 * MIB / torch.npu.mem_get_info()[1])
    pool = torch.npu.MemPool(use_on_oom=lends)
    with torch.npu.use_mem_pool(pool):
        allocate(40 * MIB)
    if lends:
        assert lies_in(pool, allocate(30 * MIB))
    else:
        with pytest.raises(torch.OutOfMemoryError):
            allocate(30 * MIB)


@pytest.mark.parametrize(("no_split", "segments"), [(False, 1), (True, 3)])
def test_a_pool_can_keep_its_segments_whole(no_split, segments):
    pool = torch.npu.MemPool(no_split=no_split)
    with torch.npu.use_mem_pool(pool):
        kept = [allocate(2 * MIB) for _ in range(3)]
    assert len(pool.snapshot()) == segments and all(lies_in(pool, each) for each in kept)


def test_a_pool_takes_its_segments_from_a_pluggable_allocator(library, monkeypatch):
    monkeypatch.chdir(library.parent)
    pluggable = torch.npu.NPUPluggableAllocator(library.name, "take", "give")
    pool = torch.npu.MemPool(pluggable.allocator())
    with torch.npu.use_mem_pool(pool):
        assert (torch.ones(8, device="npu") + 1).sum().item() == 16
        with pytest.raises(torch.OutOfMemoryError):
            allocate(101 * MIB)
    assert (read(library, "held"), read(library, "last_device")) == (2 * MIB, 7)
    del pool
    assert read(library, "held") == 0


def test_a_pluggable_allocator_can_replace_the_cache(library):
    def program():
        torch.npu.set_device(1)
        assert torch.npu.get_allocator_backend() == "native"
        pluggable = torch.npu.NPUPluggableAllocator(library, "take", "give")
        torch.npu.change_current_allocator(pluggable)
        assert torch.npu.get_allocator_backend() == "pluggable"
        weight = torch.ones(16, 16, device="npu", requires_grad=True)
        (weight @ weight).sum().backward()
        assert weight.grad.unique().tolist() == [32]
        assert read(library, "held") == torch.npu.memory_allocated() == 2 * weight.nbytes
        with pytest.raises(RuntimeError, match="before the first NPU tensor"):
            torch.npu.change_current_allocator(pluggable)
        del weight
        return read(library, "held"), read(library, "last_device")

    assert in_fresh_process(program) == (0, 1)


def test_a_collective_says_why_it_cannot_use_pluggable_memory(library):
    def body(me):
        pool = torch.npu.MemPool(torch.npu.NPUPluggableAllocator(library, "take", "give"))
        with torch.npu.use_mem_pool(pool):
            data = torch.ones(8, device="npu")
        with pytest.raises(RuntimeError, match="pluggable allocator"):
            dist.all_reduce(data)
            torch.npu.synchronize()

    run_ranks(body, 2)


def test_bad_allocators_and_pools_are_refused(library):
    with pytest.raises(OSError, match=r"(?s)missing\.so.*ERR00008"):
        torch.npu.NPUPluggableAllocator(library.with_name("missing.so"), "take", "give")
    with pytest.raises(AttributeError, match="no function 'release'"):
        torch.npu.NPUPluggableAllocator(library, "take", "release")
    for call in (
        torch.npu.MemPool,
        torch.npu.change_current_allocator,
        lambda wrong: torch.npu.use_mem_pool(wrong).__enter__(),
    ):
        with pytest.raises(TypeError, match="ERR00002"):
            call("native")


def test_raw_memory_lasts_until_it_is_deleted_once():
    stream = torch.npu.Stream()
    for given in (stream, stream.npu_stream):
        address = torch.npu.caching_allocator_alloc(1000, stream=given)
        (segment,) = (each for each in torch.npu.memory_snapshot() if each["address"] == address)
        assert (segment["stream"], torch.npu.memory_allocated()) == (stream.stream_id, 1024)
        torch.npu.caching_allocator_delete(address)
        assert torch.npu.memory_allocated() == 0
    tensor = allocate(1)
    for wrong in (address, tensor.data_ptr()):
        with pytest.raises(ValueError, match="ERR00004"):
            torch.npu.caching_allocator_delete(wrong)
    torch.npu.caching_allocator_delete(torch.npu.caching_allocator_alloc(0))
    with pytest.raises(ValueError, match="not of npu:6"):
        torch.npu.caching_allocator_alloc(1, 6, stream)
    with pytest.raises(ValueError, match="-1 bytes"):
        torch.npu.caching_allocator_alloc(-1)
