"""Lists of tensors, loss scaling and the fused optimizers use the vendor's kernels."""

from collections import Counter

import cann_double
import pytest
import torch
from npu.memory.allocations import in_fresh_process
from torch.testing import assert_close

pytestmark = pytest.mark.cann_only
OPTIMIZERS = {
    "AdamW": lambda each, **how: torch.optim.AdamW(each, amsgrad=True, **how),
    "Adam": lambda each, **how: torch.optim.Adam(each, weight_decay=0.1, **how),
    "SGD": lambda each, **how: torch.optim.SGD(each, 0.1, 0.9, 0, 0.1, nesterov=True, **how),
}


def train(device, name, factors, **how):
    """A step for each factor of the loss, on more parameters than one launch takes."""
    torch.manual_seed(0)
    parameters = [torch.randn(40).to(device).requires_grad_() for _ in range(60)]
    optimizer = OPTIMIZERS[name](parameters, **how)
    scaler = torch.amp.GradScaler(device)
    for factor in factors:
        optimizer.zero_grad()
        scaler.scale(torch.cat(parameters).square().sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    return torch.stack(parameters).detach().cpu(), scaler.get_scale()


def launches(body, folder):
    in_fresh_process(body, CANN_DOUBLE_LOG=f"{folder}/log", TORCH_NPU_FALLBACK_CPU_DISABLE=1)
    (log,) = folder.iterdir()
    return Counter(line.split()[0] for line in log.read_text().splitlines())


def test_no_kernel_is_launched_for_each_parameter(tmp_path):
    def body():
        parameters = [each.npu().requires_grad_() for each in torch.ones(60, 3)]
        for each in parameters:
            each.grad = torch.ones(3).npu()
        one = torch.ones(1).npu()
        grads = [each.grad for each in parameters]
        torch._amp_foreach_non_finite_check_and_unscale_(grads, one * 0, one)
        torch.nn.utils.clip_grad_norm_(parameters, 1)
        for make in OPTIMIZERS.values():
            for how in {"foreach": True}, {"fused": True}:
                optimizer = make(parameters, **how)
                optimizer.step()
                optimizer.zero_grad(set_to_none=False)

    found = launches(body, tmp_path)
    # A new optimizer's state starts as zeros.
    del found["aclnnInplaceZero"]
    assert max(count for name, count in found.items() if name.startswith("aclnn")) < 60, found
    for name in "NonFiniteCheckAndUnscale", "Norm", "MulScalar", "LerpScalar", "ZeroInplace":
        assert found[f"aclnnForeach{name}"]
    assert (found["aclnnFusedAdamw"], found["aclnnFusedSgd"]) == (4, 2)


@pytest.mark.parametrize("home", ["cann", "old-cann"])
def test_each_release_of_cann_skips_a_step_that_overflows(home):
    def body():
        for name in OPTIMIZERS:
            found = train("npu", name, (1, torch.inf, 1), fused=True)
            assert_close(found, train("cpu", name, (1, torch.inf, 1), foreach=False))

    home = cann_double.home().with_name(home)
    in_fresh_process(body, ASCEND_HOME_PATH=home, TORCH_NPU_FALLBACK_CPU_DISABLE=1)


@pytest.mark.filterwarnings("ignore:Sync debug mode")
def test_fused_adamw_under_a_scaler_does_not_wait():
    parameter = torch.ones(3).npu().requires_grad_()
    optimizer, scaler = torch.optim.AdamW([parameter], fused=True), torch.amp.GradScaler("npu")
    scaler.scale(parameter.sum()).backward()
    torch.npu.set_sync_debug_mode("error")
    try:
        scaler.step(optimizer)
        scaler.update()
    finally:
        torch.npu.set_sync_debug_mode("default")
    assert parameter.max().item() < 1


def test_autograd_notices_a_list_that_was_changed_in_place():
    y = torch.ones(3, device="npu", requires_grad=True).exp()
    with torch.no_grad():
        torch._foreach_mul_([y], 2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
