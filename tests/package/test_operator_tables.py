"""The two tables from which the cann driver's operators are generated."""

import re
import sys

from programs import CHECKOUT, run

TABLES = CHECKOUT / "csrc/ops/cann"


def test_the_docs_list_is_up_to_date(tmp_path):
    run(
        [sys.executable, "-m", "codegen", "docs", tmp_path / "list.md"],
        {"PYTHONPATH": CHECKOUT / "tools"},
    )
    committed = (CHECKOUT / "docs/reference/cann-operator-list.md").read_text()
    assert (tmp_path / "list.md").read_text() == committed, "Run `make format`."


def test_the_driver_calls_each_function_that_it_declares():
    users = *TABLES.glob("operators/*.yaml"), *TABLES.rglob("*.cpp")
    called = set(re.findall(r"\w+", " ".join(path.read_text() for path in users)))
    tables = "\n".join(path.read_text() for path in TABLES.glob("vendor_functions/*.yaml"))
    declared = set(re.findall(r"^(\w+):", tables, re.MULTILINE))
    assert "Topk" in declared and declared - called == set()
