"""The host driver's C++ attention kernels, beside the tiles that compute the same on the CPU."""

import pytest
import torch
from programs import run_python
from torch.testing import assert_close

import torch_npu
from ops.fused.cases import assert_follows_reference, attention, triangle
from torch_npu.ops._attention import kernels

CAUSAL = {"atten_mask": triangle(), "sparse_mode": 2}


@pytest.fixture(autouse=True)
def no_tiles_on_the_device(monkeypatch):
    def tiles(call, original=kernels.tiles):
        assert call.query.is_cpu
        return original(call)

    monkeypatch.setattr(kernels, "tiles", tiles)


def outcome(call):
    """The attention, both statistics and the gradients."""
    results = call.run()[:3]
    grads = torch.autograd.grad(results[0].sum(), call.leaves())
    return *(each.detach() for each in results), *grads


def assert_like_the_tiles(call):
    found, expected = (outcome(call.to(device, torch.float32)) for device in ("npu", "cpu"))
    assert_close(found, expected, check_device=False, equal_nan=True, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("lengths", [(16, 1), (17, 65), (64, 128), (129, 47)], ids=str)
def test_blocks_of_any_length(lengths, dtype):
    for options in {}, CAUSAL | {"sparse_mode": 3}:
        call = attention("SBH", 2, 4, 2, *lengths, value_dim=19, **options)
        assert_follows_reference(call, dtype)


@pytest.mark.parametrize("softmax_layout", ["", "TND"])
def test_statistics_of_queries_that_see_nothing_or_belong_to_no_sequence(softmax_layout):
    mask = torch.rand(80, 90) < 0.5
    mask[3] = mask[70] = mask[5, :64] = True
    options = {"atten_mask": mask, "softmax_layout": softmax_layout, "next_tockens": 2**63 - 1}
    ends = {"actual_seq_qlen": [80, 85, 100], "actual_seq_kvlen": [90, 90, 95]}
    assert_like_the_tiles(attention("TND", 1, 4, 2, 103, 99, **ends, **options))


def test_tensors_may_have_any_strides():
    call = attention("BNSD", 2, 2, 2, 70, 70, atten_mask=torch.rand(70, 70) < 0.5)
    call = call.to("npu", torch.float32)
    turned = call.map(lambda each: each.mT.contiguous().mT)
    assert_close(outcome(turned), outcome(call), atol=0, rtol=0)


def test_weights_are_exact_to_rounding_down_to_the_smallest():
    scores = torch.linspace(-110, 0, 20_000)
    query = torch.stack([scores, torch.zeros_like(scores)], 1)[None]
    identity = torch.eye(2)[None].npu()
    out = torch_npu.npu_fusion_attention(query.npu(), identity, identity, 1, "BSH")[0]
    assert_close(out.cpu().double(), query.double().softmax(-1), rtol=4e-7, atol=2e-38)


@pytest.mark.parametrize("number", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("place", range(3))
def test_numbers_that_are_not_finite_spread_as_in_the_tiles(place, number):
    call = attention("BNSD", 1, 2, 2, 70, 70)
    call.args[place].detach()[0, 0, 66, 1] = number
    found, expected = (outcome(call.to(device, torch.float32)) for device in ("npu", "cpu"))
    assert not all(each.isfinite().all() for each in expected)
    for ours, theirs in zip(found, expected, strict=True):
        assert torch.equal(ours.isfinite().cpu(), theirs.isfinite())


def test_keys_that_no_query_sees_may_hold_anything():
    band = {"sparse_mode": 0, "pre_tockens": -3, "next_tockens": 10}
    call = attention("BSND", 1, 2, 2, 20, 50, atten_mask=torch.zeros(20, 50).bool(), **band)
    expected = outcome(call.to("npu", torch.float32))
    for each in call.args[1:3]:
        each.detach()[:, :3] = each.detach()[:, 30:] = torch.nan
    assert_close(outcome(call.to("npu", torch.float32)), expected, atol=0, rtol=0)


def test_results_do_not_depend_on_the_number_of_threads():
    call = attention("BSH", 3, 4, 2, 130, 130, **CAUSAL).to("npu", torch.float32)
    threads, outcomes = torch.get_num_threads(), []
    try:
        for count in 1, 4:
            torch.set_num_threads(count)
            with torch.autograd.set_multithreading_enabled(False):
                outcomes.append(outcome(call))
    finally:
        torch.set_num_threads(threads)
    assert_close(*outcomes, atol=0, rtol=0)


def test_a_graph_replays_them():
    call = attention("BSH", 2, 4, 2, 70, 70, **CAUSAL).to("npu", torch.bfloat16)
    outcome(call)  # Checks the mask.
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        results = outcome(call)
    for _ in range(2):
        for each in call.leaves():
            each.detach().mul_(0.5)
        graph.replay()
        assert_close(results, outcome(call), atol=0, rtol=0)


def test_they_run_when_compiled():
    call = attention("BSH", 2, 4, 2, 70, 70, **CAUSAL).to("npu", torch.float32)

    def attend(*tensors):
        return torch_npu.npu_fusion_attention(*tensors, 4, "BSH", **call.kwargs)[:3]

    results = torch.compile(attend, backend="aot_eager", fullgraph=True)(*call.leaves())
    found = *results, *torch.autograd.grad(results[0].sum(), call.leaves())
    assert_close(found, outcome(call), atol=0, rtol=0)


def test_the_sanitizer_sees_what_they_read():
    code = """
        import pytest, torch, torch_npu
        data = torch.ones(1, 32, 8, device="npu")
        attend = lambda: torch_npu.npu_fusion_attention(data, data, data, 1, "BSH")
        attend()
        with torch.npu.stream(torch.npu.Stream()):
            torch.npu.synchronize()
            with torch.npu.stream(torch.npu.default_stream()):
                attend()
            with pytest.raises(RuntimeError, match="(?s)race.*attention"):
                data.add_(1)
    """
    run_python(code, env={"TORCH_NPU_SANITIZER": "1"})


def test_they_refuse_what_would_take_them_outside_their_tensors():
    x, statistic = torch.ones(1, 2, 4, 8).npu(), torch.ones(1, 2, 4, 1).npu()

    def forward(key=x, mask=None, sequences=(0, 4, 0, 4, -4, 4), out=x):
        outputs = out.clone(), statistic.clone(), statistic.clone()
        torch.ops.npu_host.attention(x, key, key, mask, sequences, 1.0, *outputs)

    forward()
    for text, arguments in [
        ("float32 tensor of size", {"key": x.half()}),
        ("float32 tensor of size", {"out": x[:, :, :3]}),
        ("six numbers", {"sequences": [0, 4]}),
        ("lies outside", {"sequences": [0, 4, 1, 4, -4, 4]}),
        ("a byte for each score", {"mask": x[..., :3].bool()}),
    ]:
        with pytest.raises(RuntimeError, match=text):
            forward(**arguments)
