import struct

import pytest
import torch
import torch.nn.functional as F
from programs import run_python
from torch.utils.checkpoint import checkpoint

DRAWS = {
    "randn": lambda x: torch.randn(64, device=x.device),
    "rand_like": torch.rand_like,
    "randperm": lambda x: torch.randperm(64, device=x.device),
    "multinomial": lambda x: x.multinomial(32),
    "dropout": F.dropout,
    "rrelu": lambda x: F.rrelu(-x, training=True),
    "attention": lambda x: F.scaled_dot_product_attention(*[x.view(1, 1, 32, 2)] * 3, None, 0.5),
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_a_draw_uses_the_generator_of_its_device_alone(draw):
    torch.manual_seed(1)
    ones = torch.ones(64, device="npu:1")
    cpu, states = torch.get_rng_state(), torch.npu.get_rng_state_all()
    first = draw(ones)
    assert not torch.equal(draw(ones), first)
    assert torch.equal(torch.get_rng_state(), cpu)
    assert torch.equal(torch.npu.get_rng_state(0), states[0])
    torch.npu.set_rng_state_all(states)
    assert torch.equal(draw(ones), first)


def test_the_state_is_a_seed_and_an_offset():
    torch.npu.manual_seed(2**40 + 7)
    torch.rand(1, device="npu")
    assert struct.unpack("Qq", bytes(torch.npu.get_rng_state().tolist())) == (2**40 + 7, 4)
    assert torch.npu.initial_seed() == 2**40 + 7


def test_all_bits_of_a_seed_matter():
    def draw(seed):
        generator = torch.Generator("npu").manual_seed(seed)
        return tuple(torch.rand(4, device="npu", generator=generator).tolist())

    assert len({draw(1), draw(1), draw(2), draw(1 + 2**32)}) == 3


def test_successive_draws_are_independent_and_well_distributed():
    torch.manual_seed(0)
    draws = torch.stack([torch.randn(4000, device="npu") for _ in range(8)]).cpu()
    torch.testing.assert_close(draws.cov(), torch.eye(8), atol=0.1, rtol=0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_the_dropout_mask(reentrant):
    ones = torch.ones(256, device="npu", requires_grad=True)
    result = checkpoint(F.dropout, ones, use_reentrant=reentrant)
    result.sum().backward()
    assert set(result.tolist()) == {0, 2}
    assert torch.equal(ones.grad, result)


def test_a_malformed_state_is_refused_and_changes_nothing():
    state = torch.npu.get_rng_state()
    with pytest.raises(RuntimeError, match="has 16 bytes"):
        torch.npu.set_rng_state(torch.get_rng_state())
    with pytest.raises(RuntimeError, match=r"(?s)multiple of 4.*ERR00003"):
        torch.npu.set_rng_state(torch.ones(16, dtype=torch.uint8))
    assert torch.equal(torch.npu.get_rng_state(), state)


def test_a_cpu_generator_is_refused():
    with pytest.raises(RuntimeError, match=r"torch\.Generator\('npu'\)"):
        torch.rand(1, device="npu", generator=torch.Generator())


def test_every_device_has_a_generator_that_the_module_seeds():
    generators = torch.npu.default_generators
    assert [str(each.device) for each in generators] == [f"npu:{index}" for index in range(8)]
    torch.npu._lazy_call(lambda: torch.npu.manual_seed_all(5))
    assert {each.initial_seed() for each in generators} == {5}
    torch.npu.seed_all()
    (drawn,) = {each.initial_seed() for each in generators}
    assert drawn != 5


def test_seeding_leaves_the_choice_of_devices_open():
    program = """
        import os, torch
        torch.npu.manual_seed(5)
        os.environ["ASCEND_RT_VISIBLE_DEVICES"] = "1,2"
        torch.npu.init()
        print(torch.npu.device_count(), torch.npu.initial_seed())
    """
    assert run_python(program).stdout == "2 5\n"
