"""TORCH_NPU_FAULTS damages ordinary work, exactly where it is told to."""

import os
import time

import pytest
import torch
import torch.distributed as dist

from torch_npu.testing import run_ranks


def with_faults(faults, body, size=1, **env):
    return run_ranks(body, size, init=size > 1, env={"TORCH_NPU_FAULTS": faults, **env})


def wrong_bits(result, expected):
    differing = result.cpu().contiguous().view(torch.uint8) ^ expected.contiguous().view(
        torch.uint8
    )
    return sum(byte.bit_count() for byte in differing[differing != 0].tolist())


def test_a_bit_flip_hits_the_products_of_one_physical_device():
    def body(me):
        for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
            data = torch.randint(-2, 3, (2, 16, 16)).to(dtype)
            for product in (
                lambda x: x[0] @ x[1],
                lambda x: x @ x,
                lambda x: torch.nn.functional.linear(x[0], x[1], x[0, 0]),
                lambda x: torch.mm(x[0], x[1], out=torch.empty_like(x[0]).t()),
            ):
                expected, damaged = product(data), product(data.to("npu:1")).cpu()
                assert wrong_bits(product(data.to("npu:0")), expected) == 0
                assert wrong_bits(damaged, expected) == 1
                assert damaged.isfinite().all() and (damaged - expected).abs().max() > 500
            assert wrong_bits(data.to("npu:1") * 3, data * 3) == 0
        assert (torch.ones(0, 4, device="npu:1") @ torch.ones(4, 4, device="npu:1")).numel() == 0

    with_faults(" BitFlip : Device = 5 ;\r\n", body, ASCEND_RT_VISIBLE_DEVICES="1,5")


def test_after_and_rate_choose_the_same_operations_in_every_run():
    def body(me):
        ones = torch.ones(4, 4, device="npu:0")
        return [call for call in range(1100) if (ones @ ones).sum().item() != 64]

    first, second = (with_faults("bitflip:device=0,after=100,rate=0.1", body)[0] for _ in "12")
    assert first == second and min(first) >= 100 and 70 < len(first) < 130


def test_a_bad_link_corrupts_what_crosses_it_and_nothing_else():
    def body(me):
        for count in (8, 50_000):
            sent = [torch.full((count,), rank + 2.0) for rank in range(3)]
            across = [int({me.rank, rank} == {1, 2}) for rank in range(3)]
            mine = sent[me.rank].npu()
            received = [torch.empty_like(mine) for _ in sent]
            dist.all_gather(received, mine)
            assert list(map(wrong_bits, received, sent)) == across
            source = (me.rank - 1) % 3
            sending = dist.isend(mine, (me.rank + 1) % 3)
            dist.recv(received[0], source)
            sending.wait()
            assert wrong_bits(received[0], sent[source]) == across[source]
            dist.all_reduce(mine)
            assert wrong_bits(mine, sum(sent)) == sum(across)
        dist.barrier()

    with_faults("bad_link:devices=2-1", body, 3)


def test_slow_devices_and_links_take_longer_and_stay_right():
    def best_time(work):
        times = []
        for _ in range(5):
            start = time.perf_counter()
            work()
            torch.npu.synchronize()
            times.append(time.perf_counter() - start)
        return min(times)

    def body(me):
        data = torch.ones(1 << 18, device="npu")
        kernel = best_time(lambda: data.mul_(1))
        link = best_time(lambda: dist.all_reduce(data))
        assert data.eq(32).all()
        return kernel, link

    faults = "slow_device:device=1,factor=1000;slow_link:devices=0-1,factor=1000"
    (_, link), (kernel, _) = with_faults(faults, body, 2)
    # No core moves a mebibyte in 3 microseconds, and load only adds time.
    assert kernel > 0.003 and link > 0.003


def test_a_malformed_setting_is_refused_with_its_reason():
    reasons = {
        "bitflop:device=1": "'bitflop:device=1' in TORCH_NPU_FAULTS .* must start with bitflip",
        "uce:device=0;bitflip": "'bitflip' .* needs 'device='",
        "bitflip:device=8": "device must be a whole number from 0 to 7",
        "bitflip:device=1.5": "device must be a whole number",
        "bitflip:device=1,device=2": "device is given twice",
        "bitflip:device=1,factor=2": "no option 'factor'",
        "bitflip:device=1,rate=5%": "rate must be a number from 0 to 1",
        "bitflip:device=1,rate=nan": "rate must be a number",
        "bitflip:device=1,after=-1": "after must be a whole number",
        "bitflip:device=1,uce:device=2": "no option 'uce:device'.*';' between faults",
        "slow_device:device=1": "needs 'factor='.*slow_device:device=2,factor=5",
        "slow_device:device=1,factor=0.5": "factor must be a number from 1",
        "bad_link:device=1": "needs 'devices='",
        "bad_link:devices=1": "each end of the link",
        "bad_link:devices=1-2-3": "each end of the link",
        "bad_link:devices=1-1": "two different devices",
        "uce:device=0;" * 2000: "longer than",
    }

    def body(me):
        for setting, reason in reasons.items():
            os.environ["TORCH_NPU_FAULTS"] = setting
            with pytest.raises(RuntimeError, match=reason):
                torch.ones(1, device="npu")
        os.environ["TORCH_NPU_FAULTS"] = " ; "
        assert torch.ones(1, device="npu").item() == 1

    run_ranks(body, 1, init=False)


@pytest.mark.cann_only
def test_the_cann_driver_refuses_faults():
    def body(me):
        with pytest.raises(NotImplementedError, match=r"TORCH_NPU_FAULTS .* host driver only"):
            torch.ones(1, device="npu")

    with_faults("bitflip:device=0", body)
