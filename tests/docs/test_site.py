"""What the strict build of `make docs` does not check by itself."""

import importlib
import inspect
import re
import sys

import pytest
import torch
from programs import CHECKOUT, run

pytestmark = pytest.mark.slow


def build(config, folder, check=True):
    return run([sys.executable, "-m", "mkdocs", "build", "-f", config, "-d", folder], check=check)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    build(CHECKOUT / "mkdocs.yml", folder := tmp_path_factory.mktemp("site"))
    return folder


def test_no_page_fetches_anything_from_elsewhere(site):
    text = "".join(path.read_text() for path in site.rglob("*.html"))
    fetched = re.findall(r'<(?:script|link|img|iframe)\b[^>]*\b(?:src|href)="([^"]*)"', text)
    assert fetched and [url for url in fetched if "//" in url] == []


def test_a_link_out_of_the_docs_leads_to_a_page(site):
    link = re.search(r'href="([^"]*fault_drill[^"]*)"', (site / "tutorials/train.html").read_text())
    assert "Plant a fault in a small" in (site / "tutorials" / link[1]).read_text()


def test_the_api_reference_has_what_its_modules_export_and_every_fused_operator(site):
    shown = "".join(path.read_text() for path in site.glob("reference/api*.html"))
    pages = "".join(path.read_text() for path in CHECKOUT.glob("docs/reference/api*.md"))
    importlib.import_module("torch_npu.ops")
    operators = "\n".join(torch._C._dispatch_get_all_op_names())
    names = set(re.findall(r"^npu::(npu_\w+)", operators, re.MULTILINE))
    for module in map(importlib.import_module, re.findall(r"::: (\S+)\n +options", pages)):
        for name in getattr(module, "__all__", ()):
            value = inspect.unwrap(getattr(module, name))
            is_defined = inspect.isfunction(value) or inspect.isclass(value)
            # The tensor types are made in a loop, so no source holds their docstrings.
            if is_defined and value.__module__.startswith("torch_npu") and "Tensor" not in name:
                names.add(name)
    assert {"npu_rms_norm", "MemoryCheckpoint"} <= names
    assert {name for name in names if not re.search(f'<h3 id="[^"]*{name}"', shown)} == set()


@pytest.mark.parametrize("link", ["gone.md", "#gone", "../gone.py", "../NOTES.md#gone"])
def test_a_broken_link_fails_the_build(tmp_path, link):
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/index.md").write_text(f"# Home\n\n[Notes](../NOTES.md#notes), [it]({link})")
    (tmp_path / "NOTES.md").write_text("# Notes\n\n[Home](docs/index.md#home)")
    (config := tmp_path / "mkdocs.yml").write_text(
        f"INHERIT: {CHECKOUT}/mkdocs.yml\nhooks: [{CHECKOUT}/tools/site_hooks.py]\n"
        "plugins: []\nwatch: []\nnav: [Home: index.md]"
    )
    outcome = build(config, tmp_path / "site", check=False)
    assert outcome.status == 1 and "with 1 warning" in outcome.stdout + outcome.stderr, outcome
    assert "gone" in outcome.stderr
