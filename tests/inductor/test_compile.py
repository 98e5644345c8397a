"""`torch.compile` with Inductor."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from programs import run_python
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_npu
from inductor.compiling import (  # noqa: F401
    chain,
    fresh_compiler,
    generated,
    generates_kernels,
    operators_in,
    start,
)
from torch_npu.testing import run_ranks

pytestmark = pytest.mark.both_drivers


def test_a_chain_is_one_kernel_for_every_size_on_the_tensors_device():
    compiled = torch.compile(chain, dynamic=True, fullgraph=True)
    compiled(*torch.randn(2, 5, device="npu:1").clone().unbind())
    for size in (7, 1000):
        x, y = torch.randn(2, size, device="npu:1").clone().unbind()
        with torch.compiler.set_stance("fail_on_recompile"):
            names, found = operators_in(lambda: compiled(x, y))  # noqa: B023
        assert_close(found, chain(x, y))
        assert len(set(generated(names))) == generates_kernels()
        assert ("aten::relu" in names) != generates_kernels()


def test_a_block_with_fused_operators_trains_with_dynamic_shapes():
    def block(x, gain, weight):
        hidden = torch_npu.npu_swiglu(torch_npu.npu_rms_norm(x, gain)[0] @ weight)
        return F.log_softmax(hidden, -1)

    compiled = torch.compile(block, dynamic=True, fullgraph=True)
    for rows in (3, 6):
        shapes = (rows, 16), (16,), (16, 64)
        inputs = [torch.randn(shape, device="npu", requires_grad=True) for shape in shapes]
        grad = torch.randn(rows, 32, device="npu")
        found, expected = (each(*inputs) for each in (compiled, block))
        assert_close(found, expected, atol=1e-4, rtol=1e-4)
        grads = [torch.autograd.grad(each, inputs, grad) for each in (found, expected)]
        assert_close(*grads, atol=1e-3, rtol=1e-3)
    names, _ = operators_in(lambda: compiled(*inputs))
    assert any(name.startswith("npu::") and "rms_norm" in name for name in names)
    assert ("aten::_log_softmax" in names) != generates_kernels()  # Whole, for the card's kernel.


def test_checkpointed_dropout_uses_the_devices_generator_and_one_mask():
    def region(x):
        return F.dropout(x, 0.5) * x, F.scaled_dot_product_attention(x, x, x)

    compiled = torch.compile(lambda x: checkpoint(region, x, use_reentrant=False), fullgraph=True)
    x = torch.ones(1, 2, 8, 16, device="npu", requires_grad=True)
    cpu_state = torch.get_rng_state()
    torch.npu.manual_seed(3)
    (first, attended), (second, _) = compiled(x), compiled(x)
    torch.npu.manual_seed(3)
    assert torch.equal(compiled(x)[0], first) and not torch.equal(first, second)
    assert set(first.cpu().unique().tolist()) == {0, 2}
    assert torch.equal(torch.get_rng_state(), cpu_state)
    torch.autograd.backward([first, attended], [torch.ones_like(x), torch.zeros_like(x)])
    assert_close(x.grad, 2 * first)


def test_checkpointing_saves_only_the_inputs():
    def region(x):
        return (x @ x @ x) @ x

    x, saved = torch.randn(8, 8, device="npu", requires_grad=True), []
    compiled = torch.compile(lambda x: checkpoint(region, x, use_reentrant=False), fullgraph=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        compiled(x)
    assert {each.untyped_storage().data_ptr() for each in saved} == {x.data_ptr()}


def test_work_goes_to_the_stream_that_the_function_selects():
    seen = []

    @torch.library.custom_op("compile_test::note_stream", mutates_args=())
    def note_stream(x: torch.Tensor) -> torch.Tensor:
        seen.append(torch.npu.current_stream())
        if x.cpu().isnan().any():
            raise ValueError("planted")
        return x.clone()

    note_stream.register_fake(torch.empty_like)
    home, side = torch.npu.current_stream(), torch.npu.Stream()

    @torch.compile(fullgraph=True)
    def function(x):
        side.wait_stream(torch.npu.current_stream())
        with torch.npu.stream(side):
            y = note_stream(x)
        torch.npu.current_stream().wait_stream(side)
        return note_stream(y)

    x = torch.randn(8, device="npu")
    assert_close(function(x), x)
    assert seen == [side, home]
    with pytest.raises(ValueError, match="planted"):
        function(x * torch.nan)
    assert torch.npu.current_stream() == home


def test_calls_of_the_device_module_break_the_graph_quietly():
    def function(x):
        y = x + torch.npu.current_device()
        torch.npu.synchronize()
        with torch.npu.device(1):
            elsewhere = torch.ones(1, device="npu")
        torch.npu.empty_cache()
        return y, elsewhere, torch.npu.memory_allocated() > 0

    def constants(x):
        return (
            x + torch.npu.device_count() + torch.npu.is_available() + torch.npu.is_bf16_supported()
        )

    x = torch.zeros(1, device="npu")
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert_close(torch.compile(function, backend="aot_eager")(x), function(x))
        assert_close(torch.compile(constants, backend="eager", fullgraph=True)(x), constants(x))


def test_bernoulli_keeps_the_type_of_its_input():
    def function(x):
        return torch.bernoulli(x, 1.0), x.clone().bernoulli_(1.0), x.clone().bernoulli_(x + 1)

    x = torch.zeros(4, dtype=torch.float64, device="npu")
    assert_close(torch.compile(function, fullgraph=True)(x), function(x))


def test_loops_keep_their_order_in_npu_graphs_only():
    from torch._inductor import config

    seen = []

    def note(nodes):
        seen.append(config.loop_index_inversion_in_fusion)
        return nodes

    with config.patch(_pre_fusion_custom_pass=note, force_disable_caches=True):
        for device in ("npu", "cpu"):
            torch.compile(lambda x: x @ x)(torch.eye(4, device=device))
    assert seen == [False, True]


def test_argmax_counts_in_the_tensors_order():
    x = torch.zeros(16, 32, device="npu")
    x[2, 5] = 1
    assert torch.compile(lambda x: x.t().argmax())(x).item() == 5 * 16 + 2


@pytest.mark.host_only
def test_strict_mode_is_not_handed_cached_kernels():
    def names():
        start()
        x, y = torch.randn(2, 5, device="npu:1").clone().unbind()
        compiled = torch.compile(chain, dynamic=True, fullgraph=True)
        compiled(x, y)
        return operators_in(lambda: compiled(x, y))[0]

    assert generated(names())
    strict = {"TORCH_NPU_HOST_STRICT": 1}
    [found] = run_ranks(lambda rank: names(), 1, env=strict, init=False)
    assert "aten::relu" in found and not generated(found)


def test_npu_backend(monkeypatch):
    x = torch.eye(4, device="npu")

    def run(**options):
        torch.compiler.reset()
        return torch.compile(lambda x: x @ x, options=options)(x)

    assert_close(run(), x)  # From here on it is in the cache.
    for name, generator in (("ascendc", "Ascend C"), ("mlir", "MLIR"), (" DVM\r", "DVM")):
        monkeypatch.setenv("TORCHINDUCTOR_NPU_BACKEND", name)
        with pytest.raises(RuntimeError, match=f"TORCHINDUCTOR_NPU_BACKEND.*{generator}"):
            run()
        assert_close(run(npu_backend="Default"), x)
        monkeypatch.setenv("TORCHINDUCTOR_NPU_BACKEND", "")
        with pytest.raises(RuntimeError, match=f"npu_backend.*{generator}"):
            run(npu_backend=name)
    with pytest.raises(RuntimeError, match="'tvm' is not valid"):
        run(npu_backend="tvm")
    with pytest.raises(RuntimeError, match="only Inductor's Python wrapper"):
        run(cpp_wrapper=True)
    on_cpu = torch.compile(lambda x: x @ x, options={"npu_backend": "mlir"})
    assert_close(on_cpu(x.cpu()), x.cpu())


@pytest.mark.long
@pytest.mark.parametrize(
    "first", ["", "import torch_npu._inductor", "import torch._inductor.lowering"]
)
def test_a_program_needs_no_import_and_torch_loads_no_compiler(first):
    run_python(f"""
        import sys, torch
        compiler = "torch._dynamo", "torch._inductor", "torch_npu._inductor"
        assert not [name for name in sys.modules if name.startswith(compiler)]
        {first}
        compiled = torch.compile(lambda x: x @ x, options={{"npu_backend": "default"}})
        assert not torch.npu.is_initialized()
        assert compiled(torch.eye(4, device="npu")).sum().item() == 4
    """)


@pytest.mark.long
def test_control_flow_constants_mutation_and_the_cpu():
    def function(x, index, cache):
        cache[index] = x[:2] * torch.tensor([1.0, 2, 3, 4], device="npu")
        chosen = torch.cond(x.sum() > 0, lambda x: x + 1, lambda x: x - 1, (x,))
        return chosen, torch.cat(x.split(2, 1), 1), x.t()[1:], x.cpu() + 1, x[x > 0].sum()

    x, index = torch.randn(4, 4, device="npu"), torch.tensor([0, 2], device="npu")
    found, expected = torch.zeros_like(x), torch.zeros_like(x)
    compiled = torch.compile(function, fullgraph=True)
    assert_close(compiled(x, index, found), function(x, index, expected))
    assert_close(found, expected)


def convolutions():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 3)
    return nn.Sequential(*layers), torch.randn(4, 3, 10, 10)


def transformer():
    layer = nn.TransformerEncoderLayer(32, 2, 64, 0, "gelu", batch_first=True)
    return nn.Sequential(nn.Embedding(50, 32), layer), torch.randint(50, (2, 8))


@pytest.mark.long
@pytest.mark.parametrize("build", [convolutions, transformer])
def test_a_model_gets_the_gradients_of_eager(build):
    torch.manual_seed(0)
    model, x = (each.to("npu") for each in build())
    reference = copy.deepcopy(model)
    for each in (torch.compile(model, fullgraph=True), reference):
        F.cross_entropy(each(x).flatten(1), torch.arange(len(x), device="npu")).backward()
    grads = ([each.grad for each in module.parameters()] for module in (model, reference))
    assert_close(*grads, atol=1e-4, rtol=1e-4)
    assert_close(model.state_dict(), reference.state_dict())
