"""Show the peak memory of examples/train_fsdp2.py under each MULTI_STREAM_MEMORY_REUSE mode.

Active memory is what tensors hold, plus what has been freed and cannot be reused yet. Options not
listed here are passed to the example.
"""

import argparse
import sys

from example_job import run_example

from torch_npu.cli import _options
from torch_npu.cli._errors import CommandError

MODES = ("0", "1", "2", "3")
KINDS = ("allocated", "active", "reserved")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--ranks", type=_options.positive_int, default=8, help="ranks in a run")
    args, options = parser.parse_known_args()

    print(f"Peak MiB on rank 0 of {args.ranks}")
    print("mode", *(f"{kind:>10}" for kind in KINDS), "  active memory saved over mode 0")
    active = {}
    for mode in MODES:
        report = run_example("npu", args.ranks, options, MULTI_STREAM_MEMORY_REUSE=mode)
        peaks = {kind: report["memory_stats"][f"{kind}_bytes.all.peak"] / 2**20 for kind in KINDS}
        active[mode] = peaks["active"]
        saved = 1 - active[mode] / active["0"]
        print(f"{mode:>4}", *(f"{peak:10.2f}" for peak in peaks.values()), f"  {saved:.1%}")


if __name__ == "__main__":
    try:
        main()
    except CommandError as error:
        sys.exit(f"error: {error}")
