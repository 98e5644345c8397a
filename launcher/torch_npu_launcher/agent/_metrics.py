"""The launcher's own Prometheus endpoint, which outlasts the workers'."""

import os
import threading
import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from torch_npu.distributed import _useful_time
from torch_npu_launcher.state._policy import RunState
from torch_npu_launcher.util._console import say
from torch_npu_watchdog.metrics import listener as ports
from torch_npu_watchdog.metrics.server import Server
from torch_npu_watchdog.text import printable

PORT_VARIABLE = "TORCH_NPU_LAUNCHER_METRICS_PORT"
# Listed from the start, since Prometheus sees no increase in a counter that appears at 1.
_CAUSES = (
    *("dead", "mismatch", "device_error", "nonfinite", "frozen", "unreachable", "deadlock"),
    *("stalled", "hung", "exit", "lost", "membership"),
)


class LauncherMetrics:
    """The main thread replaces each field whole, and the endpoint's threads read them."""

    def __init__(self, state: RunState, useful_time: int) -> None:
        self._useful_time = useful_time  # The file in which the first worker counts it.
        self.state = state
        self.nodes = 0  # While workers run.
        self._lost: tuple[float, float | None] = 0.0, None  # So far, and since when.

    def note_stop(self, since: float) -> None:
        """Counts time as lost from `since`, unless it is being counted already."""
        self.nodes = 0
        if self._lost[1] is None:
            self._lost = self._lost[0], since

    def note_start(self, nodes: int) -> None:
        """Ends the lost time, as workers have started on that many nodes."""
        self._lost = self.lost_seconds(), None
        self.nodes = nodes

    def lost_seconds(self) -> float:
        """The time from faults to new workers, over the whole run."""
        total, since = self._lost
        return total if since is None else total + time.monotonic() - since

    def collect(self) -> Iterator[Metric]:
        """The metrics of one scrape, for prometheus_client."""
        state = self.state

        def family(
            kind: type, name: str, text: str, label: str, values: dict[str, float]
        ) -> Metric:
            metric = kind(
                f"torch_npu_launcher_{name}", text, labels=["run_id", label][: 1 + bool(label)]
            )
            for key, value in values.items():
                metric.add_metric([printable(state.run_id), printable(key)], value)
            return metric  # type: ignore[no-any-return]

        counter, gauge = CounterMetricFamily, GaugeMetricFamily
        restarts: dict[str, float] = {**dict.fromkeys(_CAUSES, 0), **state.restarts}
        lost = {"": self.lost_seconds()}
        yield family(counter, "restarts", "Restarts of the run.", "cause", restarts)
        yield family(counter, "lost_seconds", "Time from faults to new workers.", "", lost)
        if useful := _useful_time.read(self._useful_time):
            yield family(counter, "useful_seconds", "Time in new steps.", "", {"": useful[1]})
        yield family(counter, "blames", "Failures laid to a node.", "node", {**state.blames})
        yield family(gauge, "generation", "The round, from 0.", "", {"": state.generation})
        yield family(gauge, "nodes", "Nodes at work, or 0 while this waits.", "", {"": self.nodes})


def serve(metrics: LauncherMetrics) -> None:
    """As with the workers' endpoint, a failure is only a warning."""
    if not (setting := os.environ.get(PORT_VARIABLE, "").strip()):
        return
    try:
        port = ports.parse_port(setting)
        if os.environ.get(ports.PORT_VARIABLE, "").strip().lstrip("0") == str(port):
            raise ValueError(f"port {port} is the workers' ({ports.PORT_VARIABLE})")
        listener = ports.listen(os.environ.get(ports.ADDRESS_VARIABLE), port)
    except (OSError, ValueError) as error:
        say(f"warning: {error}. The launcher goes on without metrics; see {PORT_VARIABLE}.")
        return
    registry = CollectorRegistry()
    registry.register(metrics)  # type: ignore[arg-type, unused-ignore]
    server = Server(listener, registry, ports.warn)
    threading.Thread(target=server.serve_forever, name="launcher-metrics", daemon=True).start()
