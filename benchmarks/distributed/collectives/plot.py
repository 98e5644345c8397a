"""The picture in the manual."""

import itertools
from pathlib import Path

from benchmarks.distributed.collectives.contenders import CONTENDERS, TWO_NODES
from benchmarks.distributed.collectives.floors import Times, with_fastest_mpi
from torch_npu.cli import _options

# Colours that colour-blind readers can tell apart, and markers for those who print.
_STYLES = {
    "hccl": ("hccl", "o-", "#0072b2"),
    "bare": (CONTENDERS["bare"].label, "x:", "#555555"),
    "mpi": ("The fastest MPI", "^-", "#009e73"),
    "gloo": ("Gloo", "s-", "#d55e00"),
    TWO_NODES: (CONTENDERS[TWO_NODES].label, "D--", "#56b4e9"),
}


def plot(times: Times, title: str, path: Path) -> None:
    """Draws time against size, in a panel per rank count and operation. Takes one dtype."""
    from matplotlib.figure import Figure  # type: ignore[import-not-found, unused-ignore]

    ranks = sorted({case.ranks for case in times})
    ops = list(dict.fromkeys(case.op for case in times))
    figure = Figure(figsize=(max(2.7 * len(ops), 8), 2.6 * len(ranks) + 0.9), layout="constrained")
    panels = figure.subplots(len(ranks), len(ops), sharey=True, squeeze=False)
    lines = {}
    for (count, op), panel in zip(itertools.product(ranks, ops), panels.flat, strict=True):
        rows = {
            case.size: with_fastest_mpi(row)
            for case, row in times.items()
            if (case.ranks, case.op) == (count, op)
        }
        sizes = sorted(rows)
        for name in (name for name in _STYLES if name in rows[sizes[0]]):
            label, shape, color = _STYLES[name]
            values = [rows[size][name] for size in sizes]
            (lines[label],) = panel.semilogy(values, shape, color=color, markersize=5)
        panel.set_title(f"{op}, {count} ranks", fontsize=11)
        panel.set_xticks(range(len(sizes)), map(_options.format_size, sizes), fontsize=9)
        panel.yaxis.set_major_formatter(
            lambda us, _: f"{us:g} µs" if us < 1000 else f"{us / 1000:g} ms"
        )
        panel.tick_params(which="minor", left=False)
        panel.grid(axis="y", alpha=0.3)
        panel.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title)
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(path, dpi=150)
