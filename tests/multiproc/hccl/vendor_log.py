"""What the double has logged of this rank's calls, given CANN_DOUBLE_LOG."""

import os
from pathlib import Path


def vendor_log():
    path = Path(f"{os.environ['CANN_DOUBLE_LOG']}{os.getpid()}")
    return path.read_text() if path.exists() else ""
