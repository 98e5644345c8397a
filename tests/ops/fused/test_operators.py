"""What every fused operator must do, and the details of the small ones."""

import pytest
import torch
from programs import run_python
from torch.nn import functional

import torch_npu
from ops.fused.cases import (
    assert_follows_reference,
    assert_passes_opcheck,
    assert_refused,
    case,
    fixed,
    leaf,
    small_cases,
)

CASES = small_cases()
ONE_OF_EACH = {each.op: name for name, each in reversed(CASES.items())}.values()


def ones(*shape, dtype=None):
    return torch.ones(shape, dtype=dtype, device="npu")


@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients_follow_the_reference(name):
    for dtype in torch.float64, torch.float32, torch.float16, torch.bfloat16:
        assert_follows_reference(CASES[name], dtype)


@pytest.mark.parametrize("name", CASES)
def test_strided_inputs_give_the_same_and_are_left_alone(name):
    def strided(tensor):
        order = list(reversed(range(tensor.dim())))
        return tensor.permute(order).contiguous().permute(order)

    plain = CASES[name].to("npu", torch.float32)
    other = plain.map(strided)
    torch.testing.assert_close(other.run(), plain.run())
    torch.testing.assert_close((other.args[0], plain.args[0]), (CASES[name].args[0],) * 2,
                               check_device=False)  # fmt: skip


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[] if name in ONE_OF_EACH else pytest.mark.long) for name in CASES],
)
def test_opcheck(name):
    assert_passes_opcheck(CASES[name])


@pytest.mark.parametrize("name", CASES)
def test_meta_tensors_get_the_real_shapes_and_dtypes(name):
    def described(device):
        call = CASES[name].to(device, torch.bfloat16)
        tensors = [each for each in call.run() if isinstance(each, torch.Tensor)]
        tensors += torch.autograd.grad(tensors[0].sum(), call.leaves(), materialize_grads=True)
        return [(each.shape, each.dtype) for each in tensors]

    assert described("meta") == described("npu")


@pytest.mark.parametrize("device", ["npu", "cpu"])
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_autocast_changes_nothing(name, device):
    for dtype in torch.float32, torch.float16:
        call, plain = (CASES[name].to(device, dtype) for _ in range(2))
        with torch.autocast(device, torch.bfloat16):
            result = call.run()[0]
        torch.testing.assert_close(result, plain.run()[0], rtol=0, atol=0)
        result.sum().backward()
        assert call.leaves()[0].grad.dtype == dtype


def test_a_compiled_block_is_one_graph_and_follows_eager_mode():
    def block(x, gamma, cos, routes, experts, target):
        heads = torch_npu.npu_rms_norm(x, gamma)[0].unflatten(-1, (2, 4))
        heads = torch_npu.npu_rotary_mul(heads, cos, cos)
        x = torch_npu.npu_fusion_attention(heads, heads, heads, 2, "BSND")[0].reshape(-1, 8)
        rows, order = torch_npu.npu_moe_token_permute(x, routes)
        counts = (routes[:, None] == torch.arange(2, device="npu")).sum(0)
        options = {"group_list": counts, "group_list_type": 1, "split_item": 2, "group_type": 0}
        rows = torch_npu.npu_swiglu(torch_npu.npu_grouped_matmul([rows], [experts], **options)[0])
        logits = torch_npu.npu_moe_token_unpermute(rows, order)
        return torch_npu.npu_cross_entropy_loss(logits, target)[0]

    compiled = torch.compile(block, backend="aot_eager", fullgraph=True, dynamic=True)
    for length in 3, 5:
        routes = torch.arange(2 * length) % 3 % 2
        inputs = leaf(2, length, 8), leaf(8), fixed(length, 1, 4), routes, leaf(2, 8, 12), routes
        call = case("", *inputs).to("npu", torch.float32)
        losses = compiled(*call.args), block(*call.args)
        torch.testing.assert_close(*[(x, torch.autograd.grad(x, call.leaves())) for x in losses])


def test_the_other_results_of_the_norms_and_the_loss():
    x, target = fixed(3, 2, 8).bfloat16().npu(), torch.tensor([0, 1, 2]).npu()
    rstd = x.float().square().mean((1, 2), keepdim=True).add(0.5).rsqrt()
    y, found = torch_npu.npu_rms_norm(x, ones(2, 8), 0.5)
    torch.testing.assert_close((y, found), ((x * rstd).bfloat16(), rstd))
    torch.testing.assert_close(torch_npu.npu_add_rms_norm(x, x * 0, ones(2, 8), 0.5)[1], rstd)
    loss, log_prob, zloss, lse = torch_npu.npu_cross_entropy_loss(x[:, 0], target)
    torch.testing.assert_close(log_prob, x[:, 0].float().log_softmax(1).bfloat16())
    assert (loss.shape, zloss.shape, lse.shape) == ((1,), (0,), (0,))


def test_half_precision_does_not_overflow_inside():
    large = ones(2, 8, dtype=torch.float16) * 1000
    torch.testing.assert_close(torch_npu.npu_rms_norm(large, ones(8))[0], large / 1000)
    torch.testing.assert_close(torch_npu.npu_fast_gelu(large * 60), large * 60)


def test_each_result_of_add_rms_norm_can_be_used_alone():
    inputs = case("", leaf(2, 4), leaf(2, 4), leaf(4)).to("npu", torch.float64).args
    assert torch.autograd.gradcheck(lambda *x: torch_npu.npu_add_rms_norm(*x)[::2], inputs)


@pytest.mark.both_drivers
@pytest.mark.filterwarnings("ignore:The operator")
@pytest.mark.parametrize("rows", [2, 0])
def test_the_mean_loss_of_no_rows_is_nan_with_a_zero_gradient_as_in_pytorch(rows):
    logits, target = ones(rows, 3).requires_grad_(), torch.full((rows,), -100).npu()
    losses = (
        torch_npu.npu_cross_entropy_loss(logits, target)[0][0],
        functional.cross_entropy(logits, target),
    )
    for loss in losses:
        assert loss.isnan() and not torch.autograd.grad(loss, logits)[0].any()


@pytest.mark.parametrize("target", [3, -1])
def test_a_class_out_of_range_is_refused(target):
    with pytest.raises(IndexError, match=f"Target {target} is out of bounds"):
        torch_npu.npu_cross_entropy_loss(ones(1, 3), torch.tensor([target]).npu())


def test_a_cast_is_a_copy_and_only_floats_have_a_gradient():
    x = ones(2).requires_grad_()
    assert torch_npu.npu_dtype_cast(x, x.dtype).data_ptr() != x.data_ptr()
    whole = torch_npu.npu_dtype_cast(x * 2.5, torch.int32)
    assert whole.tolist() == [2, 2] and not whole.requires_grad


def test_a_second_derivative_is_refused():
    x = ones(2).requires_grad_()
    (slope,) = torch.autograd.grad(torch_npu.npu_fast_gelu(x).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="second derivative is not supported"):
        slope.sum().backward()


def test_matmul_backward_gives_what_autograd_does():
    shapes = [(4,), (3, 4), (2, 1, 3, 4)], [(4,), (4, 5), (6, 4, 5)]
    for left, right in ((a, b) for a in shapes[0] for b in shapes[1]):
        factors = leaf(*left).npu(), leaf(*right).npu()
        product = torch.matmul(*factors)
        grad = torch.randn_like(product)
        found = torch.ops.aten.matmul_backward(grad, *factors, [True, True])
        torch.testing.assert_close(found, torch.autograd.grad(product, factors, grad))
    assert torch.ops.aten.matmul_backward(grad, *factors, [False, True])[0] is None


def refusals():
    x, row, index = ones(2, 2, 4), ones(4), ones(2, dtype=torch.int64)
    loss = "cross_entropy_loss", x[0], index
    return [
        (case("rms_norm", x, ones(3)), "gamma's shape [3] must be the end", 1),
        (case("rms_norm", x.int(), row), "but is torch.int32", 2),
        (case("add_rms_norm", x, x[0], row), "x2 must have shape [2, 2, 4]", 1),
        (case("add_rms_norm", x, x.half(), row), "x2 must be torch.float32", 2),
        (case("rotary_mul", x, row, row, "quarter"), "'half', 'interleave'", 3),
        (case("rotary_mul", x[0], row, row), "3 or 4 dimensions", 1),
        (case("rotary_mul", x[..., :3], row, row), "must be even", 1),
        (case("rotary_mul", x, row, ones(3, 1, 1, 4)), "r2 must broadcast", 1),
        (case("rotary_mul", x, row, row, rotate=ones(4, 4).requires_grad_()), "for rotate", 7),
        (case("swiglu", x[..., :3]), "even size in dimension -1", 1),
        (case("swiglu", x, 3), "dimension 3", 1),
        (case("fast_gelu", index), "but is torch.int64", 2),
        (case(*loss, reduction="avg"), "but is 'avg'", 3),
        (case(*loss, return_zloss=True), "return_zloss", 7),
        (case(*loss, lse_square_scale_for_zloss=0.1), "lse_square_scale_for_zloss", 7),
        (case(*loss, label_smoothing=1.5), "label_smoothing", 3),
        (case(*loss, ones(3)), "weight must have shape [4]", 1),
        (case(*loss, ones(4).requires_grad_()), "a gradient for weight", 7),
        (case("cross_entropy_loss", x, index), "input must have 2 dimensions", 1),
        (case("cross_entropy_loss", x[0], index.int()), "target must be torch.int64", 2),
    ]


def test_bad_arguments_are_refused_with_the_cause():
    assert_refused(refusals())


def test_a_kernel_for_the_device_takes_the_place_of_the_general_one():
    x = ones(2).requires_grad_()
    general = torch_npu.npu_fast_gelu(x)
    with torch.library._scoped_library("npu", "FRAGMENT") as library:
        library.impl("npu_fast_gelu", lambda x: x * 7, "PrivateUse1")
        native = torch_npu.npu_fast_gelu(x)
    assert native.tolist() == [7, 7]
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (native, general)))


def test_operators_load_at_first_use_by_any_thread_and_without_the_compiler():
    program = """
        import sys, torch, concurrent.futures
        assert not hasattr(torch.ops.npu, "other") and "torch_npu.ops" not in sys.modules
        sys.setswitchinterval(1e-5)
        def use(_):
            x = torch.ones(2, device="npu", requires_grad=True)
            torch.ops.npu.npu_swiglu(x).backward()
            return round(x.grad[1].item(), 3)
        print(set(concurrent.futures.ThreadPoolExecutor(4).map(use, range(8))))
        from torch_npu import npu_swiglu
        import torch_npu
        assert npu_swiglu is torch.ops.npu.npu_swiglu and not hasattr(torch_npu, "npu_other")
        assert "torch._dynamo" not in sys.modules and "torch.distributed.tensor" not in sys.modules
    """
    assert run_python(program).stdout == "{0.731}\n"
