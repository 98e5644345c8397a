"""Show the peak memory of examples/train_fsdp2.py under each MULTI_STREAM_MEMORY_REUSE mode.

Active memory is what tensors hold, plus what has been freed and cannot be reused yet. The modes
differ when asynchronous collectives queue behind each other, so the example runs with --prefetch,
and also without for comparison. Options not listed here are passed to the example.
"""

import argparse

from benchmarks.example_job import run_example
from benchmarks.outcome import run_benchmark
from torch_npu.cli import _options

MODES = ("0", "1", "2", "3")
KINDS = ("allocated", "active", "reserved")
# Parameters outweigh activations, as they do where FSDP2 is needed.
SIZE = ["--layers=6", "--dim=256", "--seq-len=16", "--batch-size=8", "--steps=5"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--ranks", type=_options.positive_int, default=8, help="ranks in a run")
    parser.add_argument(
        "--prefetch", type=int, nargs="+", default=[0, 2], help="blocks that are gathered ahead"
    )
    args, options = parser.parse_known_args()

    print(f"Peak MiB on rank 0 of {args.ranks}")
    print("prefetch mode", *(f"{kind:>10}" for kind in KINDS), "  active memory saved over mode 0")
    for depth in args.prefetch:
        active = {}
        for mode in MODES:
            chosen = [*SIZE, f"--prefetch={depth}", *options]
            report = run_example("npu", args.ranks, chosen, MULTI_STREAM_MEMORY_REUSE=mode)
            peaks = [report["memory_stats"][f"{kind}_bytes.all.peak"] / 2**20 for kind in KINDS]
            active[mode] = peaks[KINDS.index("active")]
            saved = 1 - active[mode] / active["0"]
            print(f"{depth:8} {mode:>4}", *(f"{peak:10.1f}" for peak in peaks), f"  {saved:.1%}")


if __name__ == "__main__":
    run_benchmark(main)
