"""``python -m torch_npu.cli``, the form that ``torchrun -m`` can start."""

import sys

from torch_npu.cli import main

if __name__ == "__main__":
    sys.exit(main())
