"""The checks behind `torch_npu.npu.stress_detect` and `torch-npu preflight`.

They use ordinary operators and transfers, so they run on any driver, and only operators that a
card has, so they never test the CPU in its place.
"""

__all__: list[str] = []
