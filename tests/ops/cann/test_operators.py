"""The native operators and the path by which they are called, on the double."""

import ctypes
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import cann_double
import pytest
import torch
import torch.nn.functional as F
from npu.memory.allocations import in_fresh_process
from torch.testing import assert_close

import torch_npu

pytestmark = pytest.mark.cann_only
CONVERTIBLE = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.uint16, torch.uint32, torch.uint64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
]


@pytest.fixture(autouse=True)
def no_fallback(monkeypatch):
    monkeypatch.setenv("TORCH_NPU_FALLBACK_CPU_DISABLE", "1")


def launches(folder):
    (log,) = folder.iterdir()
    return [line.split()[0] for line in log.read_text().splitlines()]


@pytest.mark.parametrize("source", CONVERTIBLE, ids=str)
def test_casts_between_all_of_the_vendors_dtypes(source):
    values = torch.tensor([[0, 1, 2], [100, 7, 127]]).to(source)
    for target in CONVERTIBLE:
        assert torch.equal(values.npu().T.to(target).cpu(), values.T.to(target))


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128, torch.float8_e4m3fn], ids=str)
def test_any_dtype_is_moved_on_the_device(dtype):
    values = torch.arange(12.0).view(3, 4).to(dtype)
    assert torch.equal(values.npu().T.contiguous().cpu(), values.T)
    if dtype != torch.complex128:
        assert torch.equal(torch.full((3,), 2, dtype=dtype, device="npu").cpu(), values[0, [2] * 3])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int64], ids=str)
def test_a_storage_may_start_at_any_element(dtype):
    whole = torch.arange(40, dtype=dtype, device="npu")
    start = whole.data_ptr() + 3 * whole.element_size()
    storage = torch._C._construct_storage_from_data_pointer(start, whole.device, 5 * dtype.itemsize)
    whole.new_empty(0).set_(storage)[1:].mul_(2)
    assert whole.tolist() == [0, 1, 2, 3, 8, 10, 12, 14, *range(8, 40)]


def test_results_have_the_cpus_layouts_and_dtypes():
    image, row = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last), torch.arange(5)
    for compute in (
        lambda x, y: x + y,
        lambda x, y: (y / 2).expand_as(x) < x,
        lambda x, y: x.half() * y[1].double(),
        lambda x, _: torch.cat([x, x], 1),
        lambda x, y: torch.add(y, 1, out=x.new_empty(0)),
        lambda _, y: y.to(torch.uint8) == -1,
    ):
        assert_close(compute(image.npu(), row.npu()).cpu(), compute(image, row), check_stride=True)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda x: x + x[:, :2], "must match the size"),
        (lambda x: x[0].clone().add_(x), "doesn't match the broadcast shape"),
        (lambda x: x.long().mul_(0.5), "can't be cast to the desired output type"),
        (lambda x: x[:1].expand(2, 3).neg_(), "more than one element of the written-to tensor"),
        (lambda x: x.view(-1)[1:].copy_(x.view(-1)[:-1]), "refer to a single memory location"),
        (lambda x: x @ x, "cannot be multiplied"),
        (lambda x: x.sum(2), "Dimension out of range"),
        (lambda x: torch.cat([x, x.T]), "Sizes of tensors must match"),
        (lambda x: torch.mm(x, x.T, out=x.half()), "Expected out tensor to have dtype"),
        (lambda x: x.half().fill_(1e9), "without overflow"),
        (lambda x: x + x.cpu(), "same device"),
        (lambda x: x + x.to("npu:1"), "same device"),
        (lambda x: (x.untyped_storage().resize_(0), x + 1), "freed or shrunk"),
        (lambda x: torch_npu.npu_swiglu(x), "needs an even size"),
        (lambda x: torch_npu.npu_rms_norm(x, x[:, 0]), "must be the end of the input's"),
    ],
)
def test_mistakes_are_refused_before_the_vendor_sees_them(mistake, words, capfd):
    with pytest.raises((RuntimeError, IndexError), match=words):
        mistake(torch.ones(2, 3, device="npu"))
    assert capfd.readouterr().err == ""


def test_threads_devices_and_streams_keep_apart():
    together = threading.Barrier(4, timeout=60)

    def work(index):
        stream = torch.npu.Stream(index % 2)
        together.wait()
        with torch.npu.stream(stream):
            total = torch.zeros(8, 8, device=stream.device)
            for _ in range(50):
                total = total.T + index
            return total.sum().item()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [3200 * index for index in range(4)]


def test_a_lazy_clone_is_parted_before_it_is_written():
    first = torch.ones(4, device="npu")
    second = first._lazy_clone().mul_(3)
    assert (first.tolist(), second.tolist()) == ([1] * 4, [3] * 4)


@pytest.mark.parametrize("symbol", ["aclnnNegGetWorkspaceSize", "aclnnNeg"])
def test_a_refused_call_gives_the_vendors_code_and_spoils_nothing(symbol):
    def body():
        x = torch.ones(2, device="npu")
        with pytest.raises(
            RuntimeError, match=f"(?s){symbol} failed with CANN error 561002.*ERR01"
        ):
            x.neg()
        return x.neg().tolist()

    assert in_fresh_process(body, CANN_DOUBLE_INJECT=f"{symbol}=561002@1") == [-1, -1]


def test_the_output_of_a_failed_kernel_is_never_handed_on():
    def body():
        rows = torch.ones(2, 2, device="npu").exp()
        for use in rows.cpu, rows.neg, rows.clone, rows.T.contiguous, rows.erfinv, rows[0, 0].item:
            with pytest.raises(RuntimeError, match="CANN error 507035"):
                use()

    fault = "task:aclnnExp=507035"
    in_fresh_process(body, TORCH_NPU_FALLBACK_CPU_DISABLE="0", CANN_DOUBLE_INJECT=fault)


def test_launch_blocking_raises_at_the_call():
    def body():
        x = torch.ones(2, device="npu")
        with pytest.raises(RuntimeError, match="CANN error 507015"):
            x.neg()

    in_fresh_process(body, ASCEND_LAUNCH_BLOCKING="1", CANN_DOUBLE_INJECT="task:aclnnNeg=507015")


def test_the_split_libraries_work_and_a_missing_operator_falls_back():
    def body():
        x = torch.ones(2, 2, device="npu")
        assert (x @ x + 1).sum().item() == 12
        assert_close(F.gelu(x).cpu(), F.gelu(x.cpu()))
        return list(torch.npu.cpu_fallback_counts())

    split, old = (str(cann_double.home().with_name(name)) for name in ("split-cann", "old-cann"))
    assert in_fresh_process(body, ASCEND_HOME_PATH=split) == []
    # This one lacks aclnnGeluV2.
    assert in_fresh_process(body, ASCEND_HOME_PATH=old, TORCH_NPU_FALLBACK_CPU_DISABLE=0) == [
        "aten::gelu"
    ]


@pytest.mark.parametrize("family", ["nn", "transformer"])
def test_what_needs_a_missing_library_is_composed_or_falls_back(family, tmp_path):
    def step(device):
        torch.manual_seed(0)
        x = torch.randn(1, 4, 2, 16).to(device).requires_grad_()
        y = torch_npu.npu_rms_norm(x, x[0, 0, 0])[0]
        y = torch_npu.npu_rotary_mul(y, x[:, :, :1], x[0, 0, 0])
        y = torch_npu.npu_fusion_attention(y, y, y, 2, "BSND", scale=0.1)[0]
        y = F.scaled_dot_product_attention(y, y, y, is_causal=True)
        F.silu(torch_npu.npu_swiglu(y), inplace=True).sum().backward()
        optimizer = torch.optim.AdamW([x], fused=True)
        optimizer.grad_scale = torch.tensor(4.0, device=device)
        optimizer.found_inf = torch.tensor(0.0, device=device)
        optimizer.step()
        return x.detach().cpu(), x.grad.cpu()

    (libraries := tmp_path / "lib64").mkdir()
    split = (cann_double.home().with_name("split-cann") / "lib64").iterdir()
    for each in *split, cann_double.home() / "lib64/libcann_double.so":
        if each.name != f"libopapi_{family}.so":
            (libraries / each.name).symlink_to(each)
    settings = {"TORCH_NPU_FALLBACK_CPU_DISABLE": family == "transformer"}
    settings |= {"ASCEND_HOME_PATH": tmp_path, "TORCH_NPU_WARNING_DISABLE": 1}
    in_fresh_process(
        lambda: assert_close(step("npu"), step("cpu"), rtol=1e-4, atol=1e-4), **settings
    )


@pytest.mark.parametrize("version", ["8.5.0", "9.1.0"])
def test_deterministic_mode_reaches_the_kernels(version, tmp_path):
    def body():
        for wanted in False, True, False:
            torch.use_deterministic_algorithms(wanted)
            for device in "npu:0", "npu:1":
                torch.ones(2, device=device).neg()

    in_fresh_process(body, CANN_DOUBLE_LOG=f"{tmp_path}/log", CANN_DOUBLE_VERSION=version)
    (log,) = tmp_path.iterdir()
    lines = [line for line in log.read_text().splitlines() if line.startswith("aclnnNeg")]
    assert ["deterministic=1" in line for line in lines] == [0, 0, 1, 1, 0, 0]


@pytest.mark.parametrize("chip", ["Ascend910A", "Ascend910B", "Ascend910ProB", "Ascend310P3"])
def test_a_card_that_is_too_old_is_refused_at_its_first_operator(chip):
    def body():
        for _ in range(2):
            with pytest.raises(NotImplementedError, match=f"{chip} .* no bfloat16"):
                torch.ones(2, device="npu")

    in_fresh_process(body, CANN_DOUBLE_SOC=chip)


def test_no_object_of_the_vendor_leaks():
    def body():
        x = torch.ones(2, 4, device="npu", requires_grad=True)
        F.layer_norm(torch.cat([x, x]), [4]).sum(0).clamp(max=1).sum().backward()
        with pytest.raises(RuntimeError, match="561002"):
            torch.cat([x, x])
        torch.npu.synchronize()
        return ctypes.CDLL(f"{os.environ['ASCEND_HOME_PATH']}/lib64/libascendcl.so").aclFinalize()

    assert in_fresh_process(body, CANN_DOUBLE_INJECT="aclnnCatGetWorkspaceSize=561002@2") == 0


def test_hf32_is_used_only_when_allowed(monkeypatch):
    x, one = torch.tensor([[1 + 2**-16]], device="npu"), torch.ones(1, 1, device="npu")
    assert (x @ one).item() == 1 + 2**-16
    monkeypatch.setattr(torch.npu.matmul, "allow_hf32", True)
    assert (x @ one).item() == 1


def test_fused_operators_launch_the_vendors_kernels(tmp_path):
    def body():
        x = torch.randn(1, 4, 2, 16, device="npu", requires_grad=True)
        y = torch_npu.npu_rotary_mul(
            torch_npu.npu_rms_norm(x, x[0, 0, 0])[0], x[:, :, :1], x[0, 0, 0]
        )
        y = torch_npu.npu_fusion_attention(y, y, y, 2, "BSND")[0]
        y = F.scaled_dot_product_attention(y, y, y, is_causal=True)[0]
        ends = {"actual_seq_qlen": [1, 4], "actual_seq_kvlen": [1, 4]}
        y = torch_npu.npu_fusion_attention(y, y, y, 2, "TND", **ends)[0]
        torch_npu.npu_swiglu(y).sum().backward()

    in_fresh_process(body, CANN_DOUBLE_LOG=f"{tmp_path}/log")
    kernels = launches(tmp_path)
    for name, count in ("FlashAttentionScore", 2), ("RmsNorm", 1), ("SwiGlu", 1):
        assert kernels.count(f"aclnn{name}") == kernels.count(f"aclnn{name}Grad") == count
    assert {"aclnnRotaryPositionEmbedding", "aclnnRotaryPositionEmbeddingGrad"} <= set(kernels)
    assert {"aclnnFlashAttentionVarLenScore", "aclnnFlashAttentionUnpaddingScoreGrad"} <= set(
        kernels
    )
    assert not {"aclnnBatchMatMul", "aclnnSoftmax", "aclnnRsqrt", "aclnnSilu"} & set(kernels)


@pytest.mark.parametrize(
    "attend",
    [
        lambda q, v: F.scaled_dot_product_attention(q, q, v, dropout_p=0.25),
        lambda q, v: torch_npu.npu_fusion_attention(q, q, v, 2, "BNSD", keep_prob=0.75)[0],
    ],
    ids=["sdpa", "npu_fusion_attention"],
)
def test_attention_drops_the_same_weights_in_both_directions(attend):
    query = torch.zeros(2, 2, 32, 32, device="npu")
    value = torch.eye(32).expand_as(query).npu().requires_grad_()
    weights = attend(query, value)
    assert (weights == 0).float().mean().item() == pytest.approx(0.25, abs=0.03)
    assert weights.max().item() == pytest.approx(1 / 32 / 0.75)
    assert_close(torch.autograd.grad(weights, value, value.detach())[0].cpu(), weights.mT.cpu())
    assert not torch.equal(attend(query, value), weights)


def test_more_packed_sequences_than_the_vendor_takes_at_once():
    pairs = torch.randn(3, 2050, 2, 2, 4, requires_grad=True)
    ends = list(range(2, 4101, 2))
    q, k, v = pairs.npu().flatten(1, 2)
    out, top = torch_npu.npu_fusion_attention(
        q, k, v, 2, "TND", scale=0.5, actual_seq_qlen=ends, actual_seq_kvlen=ends
    )[:2]
    q, k, v = pairs.transpose(2, 3)
    expected = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(0, 1)
    assert_close(out.cpu(), expected)
    assert_close(top[..., 0].flatten().cpu(), (q @ k.mT / 2).amax(-1).flatten())
    assert_close(*(torch.autograd.grad(each.square().sum(), pairs) for each in (out, expected)))


@pytest.mark.parametrize("home", ["cann", "old-cann"])
def test_statistics_by_token_come_from_the_vendors_kernel_where_there_is_one(home, tmp_path):
    def step(device):
        torch.manual_seed(0)
        x = torch.randn(7, 2, 16).to(device).requires_grad_()
        ends = {"actual_seq_qlen": [3, 7], "actual_seq_kvlen": [3, 7]}
        results = torch_npu.npu_fusion_attention(
            x, x, x, 2, "TND", scale=0.1, softmax_layout="TND", **ends
        )
        results[0].square().sum().backward()
        return [each.detach().cpu() for each in (*results[:3], x.grad)]

    in_fresh_process(
        lambda: assert_close(step("npu"), step("cpu")),
        ASCEND_HOME_PATH=cann_double.home().with_name(home),
        CANN_DOUBLE_LOG=f"{tmp_path}/log",
    )
    vendors = ["aclnnFlashAttentionVarLenScoreV4", "aclnnFlashAttentionUnpaddingScoreGradV4"]
    launched = [name for name in launches(tmp_path) if "Attention" in name]
    assert launched == (vendors if home == "cann" else [])


def attend_causally(query, mask):
    return torch_npu.npu_fusion_attention(*[query] * 3, 1, "BNSD", atten_mask=mask, sparse_mode=2)


@pytest.mark.filterwarnings("ignore:Sync debug mode")
def test_a_causal_modes_mask_is_checked_once_for_each_version():
    query = torch.ones(1, 1, 2, 4, device="npu", requires_grad=True)
    mask = torch.ones(2048, 2048, dtype=torch.bool).triu_(1).npu()
    attend_causally(query, mask)
    torch.npu.set_sync_debug_mode("error")
    try:
        attend_causally(query, mask[None, None])[0].sum().backward()
    finally:
        torch.npu.set_sync_debug_mode("default")
    for wrong in lambda: mask.T, lambda: mask.logical_not_():
        with pytest.raises(RuntimeError, match=r"(?s)true means hidden.*ERR01003"):
            attend_causally(query, wrong())


def test_a_mask_first_seen_in_a_capture_is_checked_by_the_replay():
    def body():
        query = torch.ones(1, 1, 2, 4, device="npu")
        mask = torch.zeros(2048, 2048, dtype=torch.bool).npu()
        with torch.npu.graph(graph := torch.npu.NPUGraph()):
            out = attend_causally(query, mask)[0]
        with pytest.raises(RuntimeError, match="true means hidden"):
            graph.replay()
            out.cpu()

    in_fresh_process(body)


@pytest.mark.parametrize(
    "attend",
    [
        lambda q, bias: F.scaled_dot_product_attention(q, q, q, bias),
        lambda q, _: F.scaled_dot_product_attention(q[0], q[0], q[0, ..., :4], is_causal=True),
        lambda q, bias: torch_npu.npu_fusion_attention(q, q, q, 2, "BNSD", pse=bias)[0],
        lambda q, _: torch_npu.npu_fusion_attention(
            *[q[0].transpose(0, 1)] * 3, 2, "TND", actual_seq_qlen=[2, 4], actual_seq_kvlen=[2, 4]
        )[0],
        lambda q, bias: torch_npu.npu_rotary_mul(
            q[..., :5].repeat(1, 200, 1, 2), *[bias[0, 0, :, :1]] * 2
        ),
        lambda q, _: torch_npu.npu_rotary_mul(q, *[q[0, 0].detach().half()] * 2),
    ],
    ids=["bias", "three dimensions", "pse", "packed with padding", "many heads", "mixed dtypes"],
)
def test_unusual_fused_calls_stay_on_the_device(attend):
    inputs = torch.randn(1, 2, 5, 8), torch.randn(1, 2, 5, 5)
    results = []
    for device in "npu", "cpu":
        leaves = [each.to(device, copy=True).requires_grad_() for each in inputs]
        out = attend(*leaves)
        results.append((out, *torch.autograd.grad(out.square().mean(), leaves, allow_unused=True)))
    assert_close(*results, check_device=False, rtol=1e-4, atol=1e-4)
