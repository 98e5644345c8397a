"""faults_rank.py, for a job with recovery. It begins with the imports that such a script does.

An interpreter that stands by runs them ahead of time.
"""

import runpy
from pathlib import Path

import torch.distributed.checkpoint.state_dict
import torch.distributed.fsdp  # noqa: F401

import torch_npu.distributed.checkpoint
import torch_npu.distributed.recovery  # noqa: F401

runpy.run_path(str(Path(__file__).with_name("faults_rank.py")), run_name="__main__")
