"""The switches, formats, legacy types and vendor names that Ascend scripts use."""

import warnings

import pytest
import torch

import torch_npu
from torch_npu.npu import _vendor, utils


@pytest.mark.parametrize(
    ("holder", "name", "default"),
    [
        (torch.npu.config, "allow_internal_format", False),
        (torch.npu.matmul, "allow_hf32", False),
        (torch.npu.conv, "allow_hf32", True),
    ],
)
def test_a_switch_reads_back_and_a_misspelt_one_is_refused(holder, name, default):
    assert getattr(holder, name) is default
    for value in (not default, default):
        setattr(holder, name, value)
        assert getattr(holder, name) is value
    with pytest.raises(AttributeError, match="allow_tf32"):
        holder.allow_tf32 = True


def test_options_are_checked_before_any_is_set():
    torch.npu.set_compile_mode(jit_compile=True)
    with pytest.raises(ValueError, match="ACL_OP_DEBUG_LEVEL=9 is not valid"):
        torch.npu.set_option({"jitCompile": "disable", "ACL_OP_DEBUG_LEVEL": 9})
    assert not torch.npu.is_jit_compile_false()
    with pytest.warns(UserWarning, match="'FASTER' is unknown"):
        torch.npu.set_option({"jitCompile": " Disable", "FASTER": 1})
    assert torch.npu.is_jit_compile_false()
    with pytest.raises(TypeError, match="Expected a dict"):
        torch.npu.set_option("jitCompile")


def test_the_deterministic_level_is_pytorchs_switch():
    for level in (2, 0):
        torch.npu.set_deterministic_level(level)
        assert torch.are_deterministic_algorithms_enabled() == bool(level)
    with pytest.raises(ValueError, match="0, 1 or 2"):
        torch.npu.set_deterministic_level(3)


def test_a_format_cast_changes_nothing():
    tensor = torch.ones(2, 2, device="npu")
    assert torch_npu.npu_format_cast(tensor, 29) is tensor
    assert torch_npu.get_npu_format(tensor) == torch_npu.Format.ND == 2
    with pytest.raises(ValueError, match=r"29 \(FRACTAL_NZ\)"):
        torch_npu.npu_format_cast(tensor, 99)
    with pytest.raises(TypeError, match="on the NPU"):
        torch_npu.get_npu_format(tensor.cpu())


def test_legacy_tensor_types_construct_convert_and_recognise():
    made = torch.npu.HalfTensor([1, 2], device=1)
    assert (made.tolist(), made.dtype, str(made.device)) == ([1, 2], torch.float16, "npu:1")
    assert torch.npu.LongTensor(2, 3).shape == (2, 3)
    converted = torch.ones(1).type(torch.npu.IntTensor)
    assert converted.is_npu and isinstance(converted, torch.npu.IntTensor)
    assert not isinstance(converted.cpu(), torch.npu.IntTensor)


def test_each_legacy_type_has_the_dtype_of_the_cpus():
    for name in [
        "BFloat16Tensor",
        "BoolTensor",
        "ByteTensor",
        "CharTensor",
        "DoubleTensor",
        "ShortTensor",
    ]:
        assert getattr(torch.npu, name)([1]).dtype == getattr(torch, name).dtype


def test_the_host_driver_has_no_cann():
    assert torch_npu.utils.get_cann_version() == utils.get_cann_version(" hccl") == ""
    assert torch.version.cann is None and not utils._is_gte_cann_version("7.0.0")
    with pytest.warns(UserWarning, match="OPP_KERNEL"):
        assert utils.get_cann_version("CUDA") == ""


def test_cann_releases_are_ordered():
    releases = ["7.0.0", "8.0.T13", "8.0.RC1", "8.0.RC3.alpha001", "8.0.0", "8.1.RC1", "10.0.0"]
    assert sorted(set(releases), key=_vendor._release_order) == releases


def test_obfuscation_fails_as_it_does_without_the_vendors_service():
    tensor = torch.ones(1, device="npu")
    for call in (
        lambda: torch.npu.obfuscation_initialize(1, 0, 1, data_type=torch.float32),
        lambda: torch.npu.obfuscation_calculate(tensor, tensor, tensor),
        lambda: torch.npu.obfuscation_finalize(tensor),
    ):
        with pytest.raises(RuntimeError, match=r"507018.*PMCC"):
            call()


def test_warnings_can_be_silenced(monkeypatch):
    with pytest.warns(UserWarning, match="no BLAS handle") as caught:
        assert torch.npu.current_blas_handle() is None
    assert caught[0].filename == __file__
    monkeypatch.setenv("TORCH_NPU_WARNING_DISABLE", "1")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        torch.npu.current_blas_handle()
