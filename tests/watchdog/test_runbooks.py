"""Each alert and each kind of verdict has its entry on the troubleshooting page."""

import re

import pytest
import yaml
from programs import CHECKOUT

from torch_npu_watchdog.board.records import KINDS

PAGE = "docs/guides/troubleshooting.md"
GROUPS = yaml.safe_load((CHECKOUT / "deploy/alerts.yml").read_text())["groups"]
ALERTS = {rule["alert"]: rule for group in GROUPS for rule in group["rules"]}


def entries():
    """The text under each heading, by its anchor."""
    _, *parts = re.split(r"^#+ (.*)$", (CHECKOUT / PAGE).read_text(), flags=re.MULTILINE)
    anchors = (re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in parts[::2])
    return dict(zip(anchors, parts[1::2], strict=True))


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_verdict_has_an_entry_that_shows_one(kind):
    assert f"\n{kind}: " in entries()[kind]


@pytest.mark.parametrize("name", ALERTS)
def test_each_alert_links_to_an_entry(name):
    page, _, anchor = ALERTS[name]["annotations"]["runbook"].partition("#")
    assert page == PAGE
    assert {anchor.replace("{{ $labels.kind }}", kind) for kind in KINDS} <= entries().keys()
