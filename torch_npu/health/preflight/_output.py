"""A pre-flight report as tables for people, and as metrics."""

from pathlib import Path

from torch_npu.health.preflight._report import VERDICTS, Link, Report
from torch_npu_watchdog.cli.output import aligned
from torch_npu_watchdog.text import printable


def tables(report: Report) -> str:
    """The report as the command prints it without `--json`."""
    sections = [_devices(report)] if report.devices else []
    if report.links:
        sections.append(_links(report))
    checks = [
        [each.name, "ok" if each.ok else "WARNING", each.detail] for each in report.host_checks
    ]
    sections.append(aligned([["host", "", ""], *checks]))
    setting = f"{report.host}, {report.driver or 'no'} driver, {report.seconds:.1f} s"
    verdict = f"Verdict: {report.verdict} ({setting})"
    if report.notes:
        sections.append([f"Note: {note}" for note in report.notes])
    sections.append([verdict, *(f"  {finding}" for finding in report.findings())])
    return "\n\n".join("\n".join(map(printable, lines)) for lines in sections)


def _devices(report: Report) -> list[str]:
    rows = [["device", "name", "status", "checked", "memory", "GFLOP/s", "GB/s", "vendor's test"]]
    for each in report.devices:
        rows.append(
            [
                str(each.id),
                each.name or "-",
                each.status.upper() if each.verdict == "faulty" else each.status,
                str(each.operations),
                f"{each.memory_tested_bytes / 2**20:.0f} MiB",
                _giga(each.speeds.get("matrix")),
                _giga(each.speeds.get("vector")),
                each.vendor_test or "-",
            ]
        )
    return aligned(rows)


def _links(report: Report) -> list[str]:
    def cell(link: Link) -> str:
        return link.status.upper() if link.verdict == "faulty" else _giga(link.bandwidth)

    cells = {frozenset(link.devices): cell(link) for link in report.links}
    ids = [device.id for device in report.devices]
    rows = [[str(a), *(cells.get(frozenset((a, b)), ".") for b in ids)] for a in ids]
    return aligned([["link GB/s", *map(str, ids)], *rows])


def _giga(value: float | None) -> str:
    return "-" if value is None else f"{value / 1e9:.1f}"


def write_metrics(report: Report, path: Path) -> None:
    """The file appears whole."""
    from prometheus_client import CollectorRegistry, Gauge, write_to_textfile

    registry = CollectorRegistry()

    def gauge(name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(f"torch_npu_preflight_{name}", meaning, labels, registry=registry)

    verdicts = gauge("verdict", "1 for the verdict of the last test.", "verdict")
    for verdict in VERDICTS:
        verdicts.labels(verdict).set(verdict == report.verdict)
    gauge("start_timestamp_seconds", "When the last test began.").set(report.started_at)
    gauge("duration_seconds", "How long it took.").set(report.seconds)

    status = gauge("device_status", "1 for a device's status.", "device", "status")
    speeds = {
        "matrix": gauge("device_flops", "Speed of bfloat16 matrix products.", "device"),
        "vector": gauge("device_bytes_per_second", "Speed of vector additions.", "device"),
    }
    for device in report.devices:
        status.labels(device.id, device.status).set(1)
        for name, speed in device.speeds.items():
            speeds[name].labels(device.id).set(speed)

    status = gauge("link_status", "1 for a link's status.", "link", "status")
    bandwidth = gauge("link_bytes_per_second", "Speed of a link's slower direction.", "link")
    for link in report.links:
        name = "{}-{}".format(*link.devices)
        status.labels(name, link.status).set(1)
        if link.bandwidth is not None:
            bandwidth.labels(name).set(link.bandwidth)

    warning = gauge("host_warning", "1 if a check of the host warns.", "check")
    for check in report.host_checks:
        warning.labels(check.name).set(not check.ok)
    write_to_textfile(str(path), registry)
