"""The format of the report of `torch-npu selftest`."""

import json

import msgspec
from programs import SAMPLES

from torch_npu.health.selftest._report import SCHEMA, Report


def test_the_sample_is_written_again_as_it_was():
    text = (SAMPLES / "selftest.json").read_text()
    report = msgspec.json.decode(text, type=Report)
    assert report.schema == SCHEMA
    assert json.dumps(msgspec.to_builtins(report), indent=2) + "\n" == text
