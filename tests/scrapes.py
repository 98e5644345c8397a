"""Reads metrics pages, and finds Prometheus's programs."""

import subprocess
import sys
import urllib.request
from contextlib import contextmanager

from programs import Program, debian_program, free_port
from prometheus_client.parser import text_string_to_metric_families

TORCH_NPU = [sys.executable, "-m", "torch_npu.cli"]


def prometheus_program(name):
    return debian_program(name, "prometheus")


def promtool(*arguments, page=None):
    command = [prometheus_program("promtool"), *arguments]
    result = subprocess.run(command, input=page, capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stdout + result.stderr


def fetch(port, path="/metrics", host="127.0.0.1"):
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with without_proxy.open(f"http://{host}:{port}{path}", timeout=60) as response:
        return response.read().decode()


def series(page, name, *by, **wanted):
    """The values of `torch_npu_<name>` with the `wanted` labels, keyed by the labels `by`."""
    found = {}
    for family in text_string_to_metric_families(page):
        for sample in family.samples:
            if sample.name == f"torch_npu_{name}" and wanted.items() <= sample.labels.items():
                key = tuple(sample.labels[label] for label in by)
                key = key[0] if len(key) == 1 else key
                assert key not in found, page
                found[key] = sample.value
    return found


@contextmanager
def exporter(tmpdir):
    """Runs `torch-npu exporter`, and gives its port."""
    port = free_port()
    with Program([*TORCH_NPU, "exporter", f"--port={port}"], {"TMPDIR": tmpdir}) as program:
        program.wait_for_output(f"http://127.0.0.1:{port}/metrics")
        yield port
        program.process.terminate()
        assert program.wait().status == 0
