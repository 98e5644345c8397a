"""What loading the package does, and what it leaves alone."""

import importlib.metadata

import pytest
from programs import run_python

NO_AUTOLOAD = {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}


@pytest.mark.parametrize("modules", ["torch", "torch_npu, torch"])
def test_either_import_registers_the_device(modules):
    program = f"""
        import {modules}
        print(torch.ones(1).npu().device)
        import torch_npu
        assert torch.npu is torch_npu.npu
    """
    assert run_python(program).stdout == "npu:0\n"


def test_importing_and_counting_start_no_thread_and_open_nothing():
    program = """
        import psutil, torch
        process = psutil.Process()
        before = process.num_threads(), process.num_fds()
        import torch_npu
        torch.manual_seed(0)
        print(torch.npu.device_count(), torch.npu.is_available(), torch.npu.is_initialized())
        assert (process.num_threads(), process.num_fds()) == before
        assert "torch_npu-device" not in open("/proc/self/maps").read()
        torch.ones(1).npu()
        assert "torch_npu-device" in open("/proc/self/maps").read()
    """
    assert run_python(program, NO_AUTOLOAD).stdout == "8 True False\n"


def test_another_torch_version_is_refused_before_the_extension_loads():
    program = """
        import sys, torch
        torch.__version__ = "2.12.1+cpu"
        try:
            import torch_npu
        except ImportError as error:
            print(error)
        assert "torch_npu._C" not in sys.modules
    """
    message = run_python(program, NO_AUTOLOAD).stdout
    assert "torch 2.12.1+cpu is installed" in message
    assert f"pip install torch=={importlib.metadata.version('torch-npu')}" in message


def test_a_cpu_program_prints_the_same_with_and_without_the_package():
    program = """
        import torch
        from torch import nn
        from torch.utils.checkpoint import checkpoint
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.GRUCell(4, 2))
        optimizer = torch.optim.AdamW(model.parameters())
        for batch in torch.utils.data.DataLoader(torch.randn(8, 4), 2, shuffle=True):
            with torch.autocast("cpu"):
                loss = checkpoint(model, batch, use_reentrant=False).sum()
            loss.backward()
            optimizer.step()
            print(loss, batch.to_sparse().sum())
        assert not hasattr(torch, "npu") or not torch.npu.is_initialized()
    """
    with_package = run_python(program, {"TORCH_NPU_DRIVER": None})
    assert with_package == run_python(program, NO_AUTOLOAD)


def test_with_no_visible_device_a_child_may_run_backward_after_its_parent():
    # Autograd starts a thread for each visible device, and then refuses to run in a forked child.
    program = """
        import os, torch
        leaf = torch.ones((), requires_grad=True)
        (leaf * 2).backward()
        if os.fork() == 0:
            (leaf * 2).backward()
            print(leaf.grad.item())
        else:
            os.wait()
    """
    assert run_python(program, {"ASCEND_RT_VISIBLE_DEVICES": ""}).stdout == "4.0\n"
