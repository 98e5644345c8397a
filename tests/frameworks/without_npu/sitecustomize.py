"""On PYTHONPATH, this makes a machine without torch_npu, for a reference run on the CPU."""

import os
import sys

os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
sys.modules["torch_npu"] = None
