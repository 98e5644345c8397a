"""`torch-npu preflight`, against faults that are injected beneath it."""

import contextlib
import io
import itertools
import json
import os
import signal
import sys
import uuid

import msgspec
import programs
import psutil
import pytest
import torch
from npu.memory.allocations import in_fresh_process
from programs import SAMPLES
from prometheus_client.parser import text_string_to_metric_families

import torch_npu
from torch_npu import cli
from torch_npu.health.checks import _links, _memory, _speeds
from torch_npu.health.preflight import _holders, _host, _tester
from torch_npu.health.preflight._baseline import read_baseline
from torch_npu.health.preflight._report import Report
from torch_npu.testing import run_ranks

SAMPLE = SAMPLES / "preflight-v1.json"


@pytest.fixture(autouse=True)
def own_node(monkeypatch):
    """Other tests use the same devices meanwhile."""
    monkeypatch.setenv("TORCH_NPU_NODE_ID", uuid.uuid4().hex)
    monkeypatch.setenv("TORCH_NPU_FALLBACK_CPU_DISABLE", "1")


def command(*options):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = cli.main(["preflight", "--duration=0", *map(str, options)])
    assert not psutil.Process().children()
    return status, output.getvalue()


def report_of(*options):
    status, output = command("--json", *options)
    report = json.loads(output)
    assert status == ["healthy", "incomplete", "faulty"].index(report["verdict"])
    return report


def preflight(devices, *options, faults="", before=lambda: None, **env):
    def body():
        before()
        return report_of("--devices", devices, *options)

    return in_fresh_process(body, TORCH_NPU_FAULTS=faults, **env)


def statuses(parts):
    return [part["status"] for part in parts]


def placed(report):
    return report["verdict"], report["faulty_devices"], report["faulty_links"]


@pytest.mark.both_drivers
def test_a_healthy_node_passes_with_the_fields_of_the_sample():
    report, sample = preflight("0,1,2"), json.loads(SAMPLE.read_text())
    assert placed(report) == ("healthy", [], []), report["summary"]
    assert [link["devices"] for link in report["links"]] == [[0, 1], [0, 2], [1, 2]]
    assert all(link["transfers"] > 192 and link["bandwidth"] > 0 for link in report["links"])
    vendor = "passed" if torch_npu.driver_name() == "cann" else "absent"
    assert report["vendor_link_test"] == vendor
    for device in report["devices"]:
        assert device["operations"] >= 192 and device["memory_tested_bytes"] > 0
        assert device["vendor_test"] == vendor
    assert report.keys() >= sample.keys()
    for part in ("devices", "links", "host_checks"):
        assert report[part][0].keys() >= sample[part][0].keys()


def test_the_weakest_faults_are_placed_by_physical_id_in_tables_and_metrics(tmp_path):
    faults = (
        "bitflip:device=1,rate=0.05;slow_device:device=6,factor=4;"
        "bad_link:devices=3-1,rate=0.05;slow_link:devices=4-6,factor=5"
    )
    metrics = tmp_path / "node.prom"
    status, text = in_fresh_process(
        lambda: command("--prometheus", metrics),
        TORCH_NPU_FAULTS=faults,
        ASCEND_RT_VISIBLE_DEVICES="1,3,4,6",
    )
    findings = text.partition("Verdict: faulty")[2].splitlines()[1:]
    names = [line.strip().partition(":")[0] for line in findings]
    assert (status, names) == (2, ["device 1", "device 6", "link 1-3", "link 4-6"]), text
    assert text.count("WRONG") == text.count("SLOW") == 3  # A device, and two cells of the matrix.
    samples = {
        (sample.name.removeprefix("torch_npu_preflight_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(metrics.read_text())
        for sample in family.samples
    }
    assert (samples["verdict", "faulty"], samples["verdict", "healthy"]) == (1, 0)
    assert samples["device_status", "1", "wrong"] == samples["link_status", "4-6", "slow"] == 1
    assert samples["link_bytes_per_second", "4-6"] < samples["link_bytes_per_second", "3-4"]
    assert list(tmp_path.iterdir()) == [metrics]


def test_a_device_whose_links_all_fail_is_blamed_in_their_place():
    report = preflight("0,1,2", faults="bad_link:devices=0-1;bad_link:devices=1-2")
    assert placed(report) == ("faulty", [1], [])


def test_a_baseline_finds_a_node_that_is_slow_throughout(tmp_path):
    baseline = tmp_path / "healthy.json"
    baseline.write_text(json.dumps(healthy := preflight("0,1")))
    assert "devices were compared only with each other" in healthy["notes"][0]
    assert "only link was not judged" in healthy["notes"][1]
    faults = "slow_device:device=0,factor=6;slow_device:device=1,factor=6;"
    report = preflight(
        "0,1", "--baseline", baseline, faults=faults + "slow_link:devices=0-1,factor=9"
    )
    assert placed(report) == ("faulty", [0, 1], [[0, 1]])
    assert report["notes"] == []


@pytest.mark.long
def test_a_baseline_passes_its_own_node_and_is_refused_for_other_devices(tmp_path):
    baseline = tmp_path / "healthy.json"
    baseline.write_text(json.dumps(preflight("0,1")))
    assert preflight("1,2,3", "--baseline", baseline)["verdict"] == "healthy"
    baseline.write_text(baseline.read_text().replace("Host CPU", "Ascend910B1"))
    report = preflight("0", "--baseline", baseline)
    assert report["verdict"] == "incomplete" and "baseline is of Ascend910B1" in report["summary"]


def test_a_hung_device_gets_a_verdict():
    report = preflight("0", "--timeout=2", faults="slow_device:device=0,factor=1e9")
    assert placed(report) == ("faulty", [0], []) and statuses(report["devices"]) == ["hung"]


@pytest.mark.long
def test_the_rest_is_tested_after_a_device_or_a_link_has_hung():
    faults = "slow_device:device=3,factor=1e9;slow_link:devices=0-2,factor=1e9"
    report = preflight("0,1,2,3", "--timeout=10", faults=faults)
    assert placed(report) == ("faulty", [3], [[0, 2]])
    assert statuses(report["links"]).count("healthy") == 2


@pytest.mark.long
@pytest.mark.parametrize(
    ("number", "verdict"),
    [(signal.SIGSTOP, ("faulty", [1], [])), (signal.SIGKILL, ("incomplete", [], []))],
)
def test_a_process_that_stops_among_the_link_tests_does_not_discredit_a_link(number, verdict):
    def sabotage():
        measure = _tester.DeviceTester.measure_link

        def stop_or_measure(self, *arguments):
            if self._device == 1:
                os.kill(os.getpid(), number)
            return measure(self, *arguments)

        _tester.DeviceTester.measure_link = stop_or_measure

    report = preflight("0,1,2", "--timeout=10", before=sabotage)
    assert placed(report) == verdict, report["summary"]
    assert statuses(report["links"]) == ["skipped", "healthy", "skipped"]


def test_a_memory_error_is_the_devices_and_a_bad_setting_is_nobodys():
    report = preflight("0", faults="uce:device=0,after=50")
    assert placed(report) == ("faulty", [0], []) and "UCE ERROR" in report["summary"]
    report = preflight("0,1,9", faults="bitflip:device=x")
    assert placed(report) == ("incomplete", [], [])
    assert "devices 0, 1: The fault 'bitflip:device=x' in TORCH_NPU_FAULTS" in report["summary"]
    assert "device 9 is not among the visible ones" in report["summary"]
    report = in_fresh_process(report_of, ASCEND_RT_VISIBLE_DEVICES="")
    assert report["verdict"] == "incomplete" and "hides every device" in report["summary"]


@pytest.mark.both_drivers
def test_a_device_in_use_on_this_node_is_left_alone():
    def body(me):
        if me.rank == 0:
            me.wait_for("held 1", "held 2")
            report = report_of("--devices=1,2")
            me.announce("tested")
            return report
        held = torch.ones(1, device=f"npu:{me.rank}")
        me.announce(f"held {me.rank}")
        me.wait_for("tested")
        return os.getpid() * int(held.item())

    nodes = [os.environ["TORCH_NPU_NODE_ID"] + name for name in "aab"]
    report, holder, _ = run_ranks(body, 3, init=False, nodes=nodes)
    assert placed(report) == ("incomplete", [], [])
    assert statuses(report["devices"]) == ["busy", "healthy"]
    assert report["devices"][0]["operations"] == 0 and f"pid {holder} " in report["summary"]
    [check] = [each for each in report["host_checks"] if each["name"] == "device_holders"]
    assert not check["ok"] and f"device 1: pid {holder} " in check["detail"]


def test_a_card_counts_as_held_by_its_device_node_or_by_its_memory():
    assert _holders.held_device(b"/dev/davinci12", "cann", b"", [4, 12]) == 1
    assert _holders.held_device(b"/dev/davinci_manager", "cann", b"", [4, 12]) is None
    report = preflight("0", before=lambda: setattr(torch.npu, "mem_get_info", lambda: (40, 100)))
    assert statuses(report["devices"]) == ["busy"] and "60% of its memory" in report["summary"]


@pytest.mark.cann_only
@pytest.mark.parametrize(
    ("injected", "verdict", "reason"),
    [
        ("AmlAicoreDetectOnline=574006", ("faulty", [0, 1], []), "found wrong bits"),
        ("AmlAicoreDetectOnline=574007", ("faulty", [0, 1], []), "voltage"),
        ("AmlAicoreDetectOnline=500000", ("incomplete", [], []), "CANN error 500000"),
        ("AmlP2PDetectOnline=574008", ("faulty", [], []), "link test failed on device 0, 1"),
    ],
)
def test_the_vendors_findings_count(injected, verdict, reason):
    report = preflight("0,1", CANN_DOUBLE_INJECT=injected)
    assert placed(report) == verdict and reason in report["summary"]


def test_interrupted_or_killed_it_leaves_no_process():
    program = [sys.executable, "-m", "torch_npu.cli", "preflight", "--devices=0", "--duration=600"]
    with programs.Program(program) as running:
        running.wait_for_output("matrix and vector work", stream="stderr")
        running.process.kill()
        assert running.wait().status == -signal.SIGKILL

    def interrupted():
        _tester.DeviceTester.stress = lambda *_: (
            os.kill(os.getppid(), signal.SIGINT),
            programs.stall_until_killed(),
        )
        return command("--devices=0")

    assert in_fresh_process(interrupted) == (130, "")


@pytest.mark.parametrize(
    "options", ["--duration=nan", "--timeout=0", "--devices=0-3", "--jsn", "--prometheus=/no/such"]
)
def test_a_bad_option_never_gives_the_status_of_faulty_hardware(options, capsys):
    with pytest.raises(SystemExit) as caught:
        cli.main(["preflight", options])
    assert caught.value.code == 1 and options.partition("=")[0] in capsys.readouterr().err


def test_metrics_never_replace_what_is_no_file(tmp_path, capsys):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(SystemExit):
        cli.main(["preflight", f"--prometheus={tmp_path / 'pipe'}"])
    assert "is not a regular file" in capsys.readouterr().err


def test_the_sample_is_written_again_as_it_was():
    sample = json.loads(SAMPLE.read_text())
    written = msgspec.convert(sample, Report).as_json()
    assert json.dumps({name: written[name] for name in sample}) == json.dumps(sample)
    assert [name for name in written if name in sample] == list(sample)


def test_the_sample_serves_as_a_baseline_however_it_was_saved(tmp_path):
    text, path = SAMPLE.read_text(), tmp_path / "baseline.json"
    sample = json.loads(text)
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        path.write_text(text, encoding, newline="\r\n")
        baseline = read_baseline(path)
        assert baseline.bandwidths[0, 1] == sample["links"][0]["bandwidth"]
        assert baseline.speeds["matrix"] == min(
            each["speeds"]["matrix"] for each in sample["devices"]
        )


def test_a_bad_baseline_is_refused_with_its_reason(tmp_path, capsys):
    sample, path = json.loads(SAMPLE.read_text()), tmp_path / "baseline.json"
    stopped = [sample["devices"][0] | {"speeds": {"matrix": 0, "vector": 5}}]
    reasons = {
        "No such file": None,
        "not JSON": "device  name",
        "not a report": "[]",
        "larger than": " " * (5 << 20),
        "schema is 2": sample | {"schema": 2},
        "verdict is 'faulty'": sample | {"verdict": "faulty"},
        "lacks the field 'matrix'": sample | {"sizes": {}},
        "no size of the matrix test": sample | {"sizes": {"matrix": 10**9}},
        "0 is no speed": sample | {"devices": stopped},
        "damaged": sample | {"links": 3},
    }
    for reason, content in reasons.items():
        if content is not None:
            path.write_text(content if isinstance(content, str) else json.dumps(content))
        assert cli.main(["preflight", "--baseline", str(path)]) == 1
        assert reason in capsys.readouterr().err
    os.mkfifo(pipe := tmp_path / "pipe")
    assert cli.main(["preflight", "--baseline", str(pipe)]) == 1
    assert "not a regular file" in capsys.readouterr().err


def test_the_host_warns_of_low_limits_and_space():
    def body():
        psutil.Process().rlimit(psutil.RLIMIT_NOFILE, (256, 256))
        os.chdir("/proc")  # No space at all.
        return {check.name: check for check in _host.check_host({})}

    checks = in_fresh_process(body)
    assert not checks["open_files"].ok and "ulimit -n" in checks["open_files"].detail
    assert not checks["working_disk"].ok and checks["device_holders"].ok


@pytest.mark.both_drivers
def test_the_memory_check_finds_a_stuck_bit_and_shared_cells(monkeypatch):
    fill, empty_like, blocks = torch.Tensor.fill_, torch.empty_like, []

    def fill_with_stuck_bit(block, value):
        fill(fill(block, value)[77:78], value | 4)
        return block

    def same_block(ramp):
        blocks.append(blocks[0] if blocks else empty_like(ramp))
        return blocks[-1]

    monkeypatch.setattr(_memory, "free_bytes", lambda: 256 << 10)
    assert _memory.check_memory(60, 1) == _memory.MemoryResult(192 << 10, None)
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "fill_", fill_with_stuck_bit)
        assert "3 of 3 blocks" in _memory.check_memory(60, 1).problem
    monkeypatch.setattr(torch, "empty_like", same_block)
    assert "of 3 blocks" in _memory.check_memory(60, 1).problem


def test_a_starved_device_is_sampled_until_it_is_cleared():
    samples, best = iter([1.0] * 20 + [9.0] * 20), {"idle": 10.0, "starved": 0.0}

    def take_pass():
        best["starved"] = max(best["starved"], next(samples))

    _speeds.DEVICES.sample(take_pass, lambda limit: _speeds.DEVICES.slow(best, limit=limit), 600)
    assert not _speeds.DEVICES.slow(best) and len(list(samples)) == 19


def test_a_lucky_sample_of_one_device_condemns_no_other():
    def give_speeds():
        speeds = [itertools.chain([100], itertools.repeat(45)), *map(itertools.repeat, (40, 15))]
        _tester.DeviceTester.measure = lambda self, sizes: dict.fromkeys(
            sizes, next(speeds[self._device])
        )

    report = preflight("0,1,2", before=give_speeds)
    assert report["faulty_devices"] == [2] and "3.0 times too slow" in report["summary"]


def test_links_of_two_kinds_are_judged_by_their_own_baselines():
    baseline = {(0, 1): 50, (0, 2): 10, (1, 2): 50}
    assert not _speeds.LINKS.slow(baseline, baseline)
    assert _speeds.LINKS.slow(baseline | {(0, 1): 10}, baseline) == {(0, 1): 5}


@pytest.mark.parametrize("count", range(10))
def test_rounds_hold_every_pair_once_and_nobody_twice(count):
    rounds = list(_links.rounds(range(count)))
    assert sorted(itertools.chain(*rounds)) == list(itertools.combinations(range(count), 2))
    assert all(len(set(itertools.chain(*pairs))) == 2 * len(pairs) for pairs in rounds)
