"""Helpers that other Ascend packages import."""


def get_cann_version(module: str = "CANN") -> str:
    """The same as `torch_npu.npu.utils.get_cann_version`."""
    from torch_npu.npu import utils  # Which imports this package.

    return utils.get_cann_version(module)
