"""Draws the manual's picture of the dashboard, with its own panels and queries, without Grafana.

Follow docs/tutorials/monitor.md until its rank has been slow for a while, and then run:

    python tools/draw_dashboard.py http://127.0.0.1:9090 docs/tutorials/dashboard.png

It needs matplotlib.
"""

import json
import re
import sys
import time
from pathlib import Path
from typing import Any

import requests
from matplotlib.figure import Figure  # type: ignore[import-not-found, unused-ignore]
from matplotlib.ticker import EngFormatter  # type: ignore[import-not-found, unused-ignore]

DASHBOARD = Path(__file__).resolve().parents[1] / "deploy/grafana-dashboard.json"
SECONDS = 80
MARGINS = {"left": 0.03, "right": 0.99, "bottom": 0, "top": 0.99}
UNITS = {"s": "s", "bytes": "B", "binBps": "B/s", "ops": "/s"}


def ask(url: str, target: dict[str, Any]) -> list[dict[str, Any]]:
    """Prometheus's answer to one query of a panel."""
    query = target["expr"].replace("$run_id", ".*").replace("$__rate_interval", "8s")
    path, now = "query" if target.get("instant") else "query_range", time.time()
    span = {"query": query, "start": now - SECONDS, "end": now, "step": 2}
    return list(requests.get(f"{url}/api/v1/{path}", span, timeout=30).json()["data"]["result"])


def draw(axes: Any, panel: dict[str, Any], url: str) -> None:
    """Fills one panel."""
    (target,) = panel["targets"]
    found = ask(url, target)
    axes.set_title(panel["title"], loc="left", fontsize=10)
    if panel["type"] == "timeseries" and found:
        for series in found:
            ages = [at - time.time() for at, _ in series["values"]]
            label = re.sub("{{(.*?)}}", r"{\1}", target["legendFormat"]).format(**series["metric"])
            axes.plot(ages, [float(value) for _, value in series["values"]], label=label)
        unit = UNITS.get(panel["fieldConfig"]["defaults"]["unit"], "")
        axes.yaxis.set_major_formatter(EngFormatter(unit))
        axes.xaxis.set_major_formatter(EngFormatter("s"))
        axes.set_ylim(bottom=0)
        axes.tick_params(labelsize=8)
        axes.legend(fontsize=8)
        return
    is_number = panel["type"] == "stat"
    rows = [each["value"][1] if is_number else _labels(each["metric"]) for each in found]
    size = 26 if is_number else 9
    axes.text(0.5, 0.5, "\n".join(rows) or "No data", ha="center", va="center", size=size)
    axes.set(xticks=[], yticks=[])


def _labels(metric: dict[str, str]) -> str:
    return "   ".join(f"{name}: {value}" for name, value in metric.items())


def main(url: str, picture: str) -> None:
    """Lays the panels out as the dashboard does."""
    panels = json.loads(DASHBOARD.read_text())["panels"]
    places = [[panel["gridPos"][key] for key in "xywh"] for panel in panels]
    figure = Figure(figsize=(11, 10))
    grid = figure.add_gridspec(max(y + h for _, y, _, h in places), 24, **MARGINS)
    for panel, (x, y, w, h) in zip(panels, places, strict=True):
        has_axis = panel["type"] == "timeseries"
        cell = grid[y + 1 : y + h - 1, x + has_axis : x + w - has_axis]
        draw(figure.add_subplot(cell), panel, url)
    figure.savefig(picture, dpi=90)


if __name__ == "__main__":
    main(*sys.argv[1:])
