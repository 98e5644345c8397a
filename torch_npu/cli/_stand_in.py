"""``torch-npu stand-in``: the files that frameworks read from CANN, for the host driver."""

from __future__ import annotations

import argparse
import os
import platform
import shlex
import sys
from pathlib import Path

from torch_npu import _C, _driver
from torch_npu_watchdog.cli.errors import CommandError, UsageError
from torch_npu_watchdog.files import create_folders, write_whole

_MARKER = "torch_npu_stand_in.txt"  # csrc/driver/api/choice.h looks for it.
_NOTE = "This is not CANN. `torch-npu stand-in` wrote it, for jobs on torch_npu's host driver.\n"
# The first releases that share device memory between processes, as the host driver does.
_CANN_VERSION = "8.3.rc1.stand-in"
_DRIVER_VERSION = "25.3.rc1.stand-in"

_NPU_SMI = f"""\
#!/bin/sh
# {_NOTE}
case "$*" in
  "info -t board"*)
    echo "Product Name     : Host CPU (a stand-in: there is no card)"
    echo "Software Version : {_DRIVER_VERSION}" ;;
  *)
    echo "npu-smi: there is no card. This stand-in answers only 'info -t board'." >&2
    exit 1 ;;
esac
"""


def add_command(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    """Register ``stand-in`` and its options."""
    parser = commands.add_parser(
        "stand-in",
        help="let frameworks that look for CANN run on the host driver",
        description="Write what frameworks read from CANN and npu-smi into a folder, and print the"
        ' variables that lead them there. Use it as: eval "$(torch-npu stand-in FOLDER)".'
        " Where the cann driver is chosen, it writes and sets nothing.",
    )
    parser.add_argument("folder", help="a new or empty folder, or one that this command wrote")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    choice = _driver.chosen()
    if choice.name is None:
        raise CommandError(choice.problem)
    if choice.name != "host":
        print(f"torch-npu stand-in: nothing to do. {choice.problem}", file=sys.stderr)
        return 0
    folder = Path(os.path.abspath(os.path.expanduser(args.folder)))
    if os.pathsep in str(folder):
        raise UsageError(f"PATH cannot hold {str(folder)!r}, which has a {os.pathsep!r} in it")
    try:
        write(folder)
    except OSError as error:
        raise CommandError(f"cannot write to {str(folder)!r}: {error.strerror}") from None
    # Last on PATH, so that a real npu-smi always wins.
    script = (
        f"export ASCEND_HOME_PATH={shlex.quote(str(folder))}\n"
        f'export PATH="$PATH":{shlex.quote(str(folder / "bin"))}\n'
    )
    sys.stdout.buffer.write(os.fsencode(script))
    return 0


def write(folder: Path) -> None:
    """Fill ``folder``, unless it holds something else. Several processes may do so at once."""
    # Nothing else is written before the marker, which a half-written folder therefore has too.
    if any(create_folders(folder).iterdir()) and not (folder / _MARKER).exists():
        raise UsageError(f"{str(folder)!r} has other files in it. Name a new or empty folder.")
    (folder / _MARKER).write_text(_NOTE)
    library = Path(_C.__file__).parent / "lib" / "libtorch_npu.so"
    files = {
        f"{platform.machine()}-linux/ascend_toolkit_install.info": f"version={_CANN_VERSION}\n",
        "bin/npu-smi": _NPU_SMI,
        # Linker scripts. DeepSpeed links its CPU optimizers with both, and calls neither.
        "lib64/libascendcl.so": f"/* {_NOTE} */\n",
        "lib64/libtorch_npu.so": f'INPUT(AS_NEEDED("{library}"))\n',
    }
    for name, text in files.items():
        create_folders((folder / name).parent)
        write_whole(folder / name, os.fsencode(text))
    (folder / "bin/npu-smi").chmod(0o700)
