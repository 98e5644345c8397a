"""The path from a device tensor to a CPU kernel and back."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch


def ones(*size, device="npu", **options):
    return torch.ones(*size, device=device, **options)


def test_in_place_operators_return_their_argument_and_write_through_views():
    base = ones(4)
    view = base[::2]
    assert view.add_(1) is view
    assert (base.tolist(), base._version) == ([2, 1, 2, 1], 1)


def test_out_arguments_are_filled_or_grown():
    fitting, empty, indices = ones(2), ones(0), ones(0, dtype=torch.int64)
    address = fitting.data_ptr()
    assert torch.add(ones(2), 1, out=fitting) is fitting
    assert (fitting.tolist(), fitting.data_ptr()) == ([2, 2], address)
    torch.sort(torch.tensor([3.0, 1.0], device="npu"), out=(empty, indices))
    assert (empty.tolist(), indices.tolist()) == ([1, 3], [1, 0])
    assert empty.untyped_storage().device == fitting.device


def test_mode_takes_out_arguments():
    values, indices = ones(0), ones(0, dtype=torch.int64)
    torch.mode(torch.tensor([3.0, 1.0, 3.0], device="npu"), out=(values, indices))
    assert values.item() == 3


def test_kernels_still_see_overlap():
    tensor = ones(4)
    with pytest.raises(RuntimeError, match="single memory location"):
        tensor[1:].add_(tensor[:-1])


def test_conjugate_views_reach_kernels():
    values = torch.randn(4, 4, dtype=torch.complex64)
    for operator in (lambda x: x.conj() @ x.mH, torch.fft.hfft, lambda x: x.conj().imag + 1):
        torch.testing.assert_close(operator(values.npu()).cpu(), operator(values))


@pytest.mark.parametrize("devices", [["npu"] * 40, ["npu:0", "npu:1", "cpu"]])
def test_foreach_writes_each_tensor_once(devices):
    tensors = [ones(2, device=device) for device in devices]
    torch._foreach_add_(tensors, 1)
    results = torch._foreach_mul(tensors, tensors)
    assert [each._version for each in tensors] == [1] * len(devices)
    assert [each.tolist() for each in results] == [[4, 4]] * len(devices)
    assert [each.device for each in results] == [each.device for each in tensors]


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.mul_(2),
        lambda x: x.copy_(torch.ones(2)),
        lambda x: torch._foreach_mul_([x], 2),
        lambda x: torch.split_with_sizes_copy(ones(2), [2], out=[x]),
    ],
)
def test_autograd_notices_a_write_to_a_saved_tensor(write):
    saved = ones(2)
    loss = (ones(2, requires_grad=True) * saved).sum()
    write(saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_mode():
    with torch.inference_mode():
        result = ones(2) + 1
        torch._foreach_add_([result], 1)
    assert result.is_inference() and result.tolist() == [3, 3]
    with pytest.raises(RuntimeError, match="inference tensor"):
        result.add_(1)


def test_cpu_autocast_leaves_the_device_alone():
    with torch.autocast("cpu"):
        assert (ones(2, 2) @ ones(2, 2)).dtype == torch.float32


def test_threads_compute_side_by_side():
    def work(number):
        with torch.npu.Stream(number % 2):
            leaf, on_cpu = ones(300, requires_grad=True), torch.zeros(300)
            for _ in range(100):
                (leaf * number).sum().backward()
                on_cpu = on_cpu + number
            return torch.equal(leaf.grad.cpu(), on_cpu)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))


def test_scalars_and_indices_may_stay_on_the_cpu():
    assert (torch.tensor(2.0) * ones(3))[torch.tensor([0, 2])].tolist() == [2, 2]


@pytest.mark.parametrize("other", ["cpu", "npu:1"])
@pytest.mark.parametrize(
    "operator",
    [
        torch.add,
        torch.mm,
        lambda a, b: b.add_(a),
        lambda a, b: torch.cat([a, b]),
        lambda a, b: torch.neg(a, out=b),
        lambda a, b: torch._foreach_add_([a], [b]),
        lambda a, b: torch.conv1d(a[None], b[..., None]),
    ],
)
def test_tensors_on_two_devices_are_refused(operator, other):
    with pytest.raises(RuntimeError, match=r"two devices.*\.to\(\)") as error:
        operator(ones(2, 2), ones(2, 2, device=other))
    assert "npu:0" in str(error.value) and other in str(error.value)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("attempt", "reason"),
    [
        (lambda: torch.empty(2, dtype=torch.qint8, device="npu"), "no quantized or strided nested"),
        (
            lambda: torch.nested.nested_tensor([ones(1), ones(2)]).unbind(),
            "no quantized or strided nested",
        ),
        (lambda: torch._masked_scale(ones(2), ones(2), 1), "_masked_scale.*no CPU kernel"),
    ],
)
def test_what_is_missing_says_so(attempt, reason):
    with pytest.raises(NotImplementedError, match=reason):
        attempt()


def test_jagged_tensors_work():
    assert torch.nested.nested_tensor([ones(1), ones(2)], layout=torch.jagged).sum().item() == 3


def kernels_of(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    return {event.name for event in profile.events()}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("form", ["is_causal", "attn_mask", "enable_gqa"])
def test_attention_takes_the_fused_kernel(form, dtype):
    query = ones(1, 4, 3, 8, dtype=dtype, requires_grad=True)
    key = ones(1, 2 if form == "enable_gqa" else 4, 3, 8, dtype=dtype)
    option = {form: ones(3, 3, dtype=torch.bool) if form == "attn_mask" else True}
    attend = torch.nn.functional.scaled_dot_product_attention
    kernels = kernels_of(lambda: attend(query, key, key, **option).sum().backward())
    assert "aten::_scaled_dot_product_flash_attention_for_cpu_backward" in kernels


@pytest.mark.parametrize(
    ("kind", "options", "kernel"),
    [
        (torch.optim.AdamW, {}, "aten::_foreach_addcdiv_"),
        (torch.optim.AdamW, {"fused": True}, "aten::_fused_adamw_"),
        (torch.optim.Adam, {"fused": True, "amsgrad": True}, "aten::_fused_adam_"),
        (torch.optim.SGD, {"fused": True, "momentum": 0.9}, "aten::_fused_sgd_"),
    ],
)
def test_optimizers_take_their_fast_paths(kind, options, kernel):
    weights = [ones(3, device=device, requires_grad=True) for device in ("npu", "cpu")]
    for weight in weights:
        weight.grad = torch.arange(3.0).to(weight.device)
    assert kernel in kernels_of(kind(weights[:1], **options).step)
    kind(weights[1:], **options).step()
    torch.testing.assert_close(weights[0].cpu(), weights[1])


def test_fused_adam_takes_an_integer_step_and_leaves_it():
    weight, step = ones(2), torch.tensor(1, device="npu")
    state = [ones(2)], [ones(2) * 0], [ones(2) * 0], [], [step]
    options = {"beta1": 0.9, "beta2": 0.99, "weight_decay": 0, "eps": 0}
    torch._fused_adamw_([weight], *state, lr=0.5, amsgrad=False, maximize=False, **options)
    assert (weight.tolist(), step.item()) == (pytest.approx([0.5, 0.5]), 1)


@pytest.mark.both_drivers
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_fused_sgd_in_half_precision_moves_every_element(dtype):
    parameter = torch.ones(100, dtype=dtype, device="npu", requires_grad=True)
    optimizer = torch.optim.SGD([parameter], lr=0.25, momentum=0.5, fused=True)
    for _ in range(2):
        parameter.grad = torch.ones_like(parameter)
        optimizer.step()
    assert parameter.tolist() == [0.375] * 100
