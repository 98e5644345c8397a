import mmap

import pytest
import torch

pytestmark = pytest.mark.both_drivers

MAPPED, PAGE = 0x2, mmap.PAGESIZE


@pytest.fixture
def pages():
    return torch.frombuffer(mmap.mmap(-1, 3 * PAGE), dtype=torch.uint8)


@pytest.mark.filterwarnings("ignore:Sync debug mode")
def test_a_registered_range_is_pinned_and_its_copies_do_not_block(pages):
    runtime, ones = torch.npu.npurt(), torch.ones_like(pages, device="npu")
    assert runtime.npuHostRegister(pages.data_ptr(), pages.nbytes, MAPPED) == 0
    assert pages.is_pinned()
    stream = torch.npu.Stream()
    stream.wait_stream(torch.npu.current_stream())
    with torch.npu.stream(stream):
        torch.npu.set_sync_debug_mode("error")
        try:
            pages.copy_(ones, non_blocking=True)
        finally:
            torch.npu.set_sync_debug_mode("default")
    assert runtime.npuHostUnregister(pages.data_ptr()) == 0
    assert stream.query() and pages.all() and not pages.is_pinned()


@pytest.mark.host_only  # CANN refuses it.
def test_a_tensor_that_is_registered_in_part_is_copied_at_once(pages):
    runtime = torch.npu.npurt()
    assert runtime.npuHostRegister(pages.data_ptr(), PAGE, MAPPED) == 0
    pages.copy_(torch.ones_like(pages, device="npu"), non_blocking=True)
    assert pages.all() and runtime.npuHostUnregister(pages.data_ptr()) == 0


def test_mistakes_get_the_vendors_codes(pages):
    runtime, start = torch.npu.npurt(), pages.data_ptr()
    register, unregister = runtime.npuHostRegister, runtime.npuHostUnregister
    bad = [(0, PAGE, MAPPED), (start + 1, PAGE, MAPPED), (start, 0, MAPPED), (start, PAGE, 0)]
    assert {register(*arguments) for arguments in bad} == {107000}
    assert register(start + PAGE, PAGE, MAPPED) == 0
    assert register(start, 3 * PAGE, MAPPED) == register(start + PAGE, 1, MAPPED) == 507910
    assert register(start, PAGE, MAPPED) == unregister(start) == 0
    assert [unregister(start + PAGE), unregister(start + PAGE)] == [0, 507911]
