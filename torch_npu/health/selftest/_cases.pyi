# The build generates this module from csrc/ops/cann/operators.
from torch_npu.health.selftest._samples import Cases

SAMPLES: Cases
CHECKS: Cases
