"""PyTorch's `varlen_attn`, and the ATen operators under it."""

import itertools

import pytest
import torch
from inductor.compiling import fresh_compiler  # noqa: F401
from programs import run_python
from torch.nn.attention.varlen import AuxRequest, varlen_attn, varlen_attn_out
from torch.testing import assert_close

pytestmark = pytest.mark.both_drivers
CAUSAL = (-1, 0)


@pytest.fixture(autouse=True)
def no_fallback(monkeypatch):
    monkeypatch.setenv("TORCH_NPU_FALLBACK_CPU_DISABLE", "1")


def bounds(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def inputs(queries, keys, key_heads=4, dtype=torch.float32):
    shapes = (queries, 4, 16), (keys, key_heads, 16), (keys, key_heads, 16)
    return [torch.randn(shape).to(dtype) for shape in shapes]


def reference(q, k, v, cu_q, cu_k, window, scale=0.25):
    seen = torch.zeros(len(q), len(k), dtype=torch.bool)
    for (top, left), (bottom, right) in itertools.pairwise(zip(cu_q, cu_k, strict=True)):
        ahead = torch.arange(left - right, 0) - torch.arange(top - bottom, 0)[:, None]
        before, after = (size if size >= 0 else len(q) + len(k) for size in window)
        seen[top:bottom, left:right] = (-before <= ahead) & (ahead <= after)
    k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (k, v))
    scores = (torch.einsum("qhd,khd->hqk", q, k) * scale).masked_fill(~seen, -torch.inf)
    weights = torch._safe_softmax(scores, -1)
    return torch.einsum("hqk,khd->qhd", weights, v), scores.logsumexp(-1)


def attend(q, k, v, cu_q, cu_k, window, **options):
    options |= {"window_size": window, "enable_gqa": True, "return_aux": AuxRequest(lse=True)}
    return varlen_attn(q, k, v, cu_q, cu_k, len(q), len(k), **options)


def check(function, tensors, cu_q, cu_k, window, tolerance=2e-5, **options):
    ours = [each.npu().requires_grad_() for each in tensors]
    exact = [each.double().requires_grad_() for each in tensors]
    out, lse = function(*ours, cu_q.npu(), cu_k.npu(), window, **options)
    wanted, wanted_lse = reference(*exact, cu_q, cu_k, window, **options)
    assert (out.dtype, lse.dtype) == (tensors[0].dtype, torch.float32)
    grad = torch.randn(out.shape).to(out.dtype)
    found = out, lse, *torch.autograd.grad(out, ours, grad.npu())
    expected = wanted, wanted_lse, *torch.autograd.grad(wanted, exact, grad.double())
    assert_close([each.cpu().double() for each in found], expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("window", [(-1, -1), CAUSAL, (5, 0), (3, 2), (-1, 4), (0, -1)], ids=str)
@pytest.mark.parametrize(
    ("queries", "keys", "spare"),
    [
        pytest.param([70, 1, 9], [70, 1, 9], 0, id="own keys"),
        pytest.param([3, 20], [11, 24], 0, id="more keys"),
        pytest.param([12, 4, 0], [5, 0, 3], 0, id="queries that see nothing"),
        pytest.param([0, 6, 0, 7, 0], [0, 6, 0, 7, 0], 3, id="padding"),
        pytest.param([0], [0], 2, id="no sequence"),
    ],
)
def test_packed_sequences_follow_the_reference(queries, keys, spare, window):
    tensors = inputs(sum(queries) + spare, sum(keys) + spare, key_heads=2)
    check(attend, tensors, bounds(queries), bounds(keys), window)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 4e-2), (torch.float16, 5e-3)])
def test_half_precision_with_a_scale(dtype, tolerance):
    cu = bounds([20, 13])
    check(attend, inputs(33, 33, dtype=dtype), cu, cu, CAUSAL, tolerance, scale=0.1)


def test_compiled_with_dynamic_shapes_and_tensors_stored_by_head():
    compiled = torch.compile(attend, dynamic=True, fullgraph=True)
    for lengths in [5, 9], [8, 2, 7]:
        tensors = inputs(sum(lengths), sum(lengths), key_heads=2)
        by_head = [each.transpose(0, 1).contiguous().transpose(0, 1) for each in tensors]
        check(compiled, by_head, bounds(lengths), bounds(lengths), CAUSAL)


def test_the_result_can_go_into_a_given_tensor():
    tensors, cu = inputs(9, 9), bounds([4, 5])
    out = torch.empty(9, 4, 16, device="npu")
    varlen_attn_out(out, *(each.npu() for each in (*tensors, cu, cu)), 5, 5, window_size=CAUSAL)
    assert_close(out.cpu(), reference(*tensors, cu, cu, CAUSAL)[0])


def test_atens_operator_also_takes_a_batch():
    def batched(q, k, v, *_):
        tensors = (each.unflatten(0, (2, -1)) for each in (q, k, v))
        forward = torch.ops.aten._flash_attention_forward
        out, lse, *_ = forward(*tensors, None, None, 6, 9, 0.0, True, False)
        return out.flatten(0, 1), lse.transpose(0, 1).flatten(1)

    check(batched, inputs(12, 18, key_heads=1), bounds([6, 6]), bounds([9, 9]), CAUSAL)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cu_seq_q": torch.tensor([4, 9])}, r"cu_seq_q must rise from 0 .* \[4, 9\]"),
        ({"cu_seq_k": torch.tensor([0, 4, 10])}, "cu_seq_k must rise .* at most the 9 tokens"),
        ({"cu_seq_k": torch.tensor([0, 5, 4])}, "cu_seq_k must rise"),
        ({"cu_seq_k": torch.tensor([0, 9])}, "one size, but have 3 and 2"),
        ({"cu_seq_k": torch.tensor([0.0, 4, 9])}, "cu_seq_k must be torch.int32"),
        ({"cu_seq_k": None}, "need cu_seq_k"),
        ({"key": torch.ones(9, 4, 8)}, "the query's size, 16"),
        ({"value": torch.ones(9, 4, 16).half()}, "value must be torch.float32"),
        ({"seqused_k": torch.tensor([2, 2])}, "seqused_k is not supported"),
        (
            {
                "block_table": torch.tensor([[0], [1]]),
                "enable_gqa": True,
                "key": torch.ones(2, 8, 4, 16),
            },
            "block_table is not supported",
        ),
    ],
)
def test_what_is_wrong_or_unsupported_is_named(change, message):
    names = "query", "key", "value", "cu_seq_q", "cu_seq_k"
    given = dict(zip(names, [*inputs(9, 9), bounds([4, 5]), bounds([4, 5])], strict=True)) | change
    given = {name: each.npu() if torch.is_tensor(each) else each for name, each in given.items()}
    with pytest.raises(RuntimeError, match=f"varlen_attn: .*{message}"):
        varlen_attn(**given, max_q=5, max_k=5)


@pytest.mark.cann_only
def test_causal_attention_with_padded_bounds_is_the_vendors_kernel(tmp_path):
    program = """
        import torch
        from torch.nn.attention.varlen import varlen_attn
        x = torch.randn(9, 2, 16, device="npu", dtype=torch.bfloat16, requires_grad=True)
        cu = torch.tensor([0, 4, 9, 9], device="npu", dtype=torch.int32)
        varlen_attn(x, x, x, cu, cu, 5, 5, window_size=(-1, 0)).sum().backward()
        torch.npu.synchronize()
    """
    run_python(program, {"CANN_DOUBLE_LOG": tmp_path / "log"})
    log = next(tmp_path.iterdir()).read_text()
    assert "FlashAttentionVarLenScore" in log and "FlashAttentionUnpaddingScoreGrad" in log
