"""Hooks for MkDocs, which let the same Markdown read well in a checkout and on the site.

A link may lead out of docs/, to any file or folder of the repository. The site gets a page for each
such target, under repository/.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

_LINK = re.compile(r"(?<=\]\()[^\s():#]+(?=(#[^\s()]*)?\))")
_SECTIONS = {
    "tutorials": "Tutorials",
    "guides": "How-to guides",
    "reference": "Reference",
    "design": "Design",
}
_LANGUAGES = {".h": "cpp", ".txt": "text", "": "text"}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Adds what the pages link to outside docs/, and completes the navigation."""
    docs = Path(config.docs_dir)
    listed = set(_entries(config.nav))
    pages = [(docs / file.src_uri, file) for file in files.documentation_pages()]
    _add_to_navigation(
        config.nav, [file.src_uri for _, file in pages if file.src_uri not in listed]
    )

    def redirect(link: str, source: Path, file: File) -> str:
        target = Path(os.path.normpath(source.parent / link))
        if not (target.is_relative_to(docs.parent) and target.exists()):
            return link  # MkDocs reports it, unless it is code that looks like a link.
        uri = _uri(target, docs)
        if uri not in files.src_uris and not target.is_relative_to(docs):
            inclusion = InclusionLevel.INCLUDED if uri in listed else InclusionLevel.NOT_IN_NAV
            added = File.generated(config, uri, content=_page(target, docs), inclusion=inclusion)
            files.append(added)
            if target.suffix == ".md":
                pages.append((target, added))
        return os.path.relpath(uri, os.path.dirname(file.src_uri) or ".")

    while pages:
        source, file = pages.pop()
        file.content_string = _LINK.sub(
            lambda link: redirect(link[0], source, file),  # noqa: B023  (called at once)
            file.content_string,
        )
    return files


def _uri(target: Path, docs: Path) -> str:
    if target.is_relative_to(docs):
        return str(target.relative_to(docs))
    # MkDocs leaves out names that start with a dot.
    path = f"repository/{target.relative_to(docs.parent)}".replace("/.", "/dot-")
    return path if target.suffix == ".md" else f"{path}.md"


def _page(target: Path, docs: Path) -> str:
    """Markdown as it is, other files as code, and a folder as the list of its names."""
    if target.suffix == ".md":
        return target.read_text()
    if target.is_dir():
        names = sorted(each.name for each in target.iterdir() if each.name != "__pycache__")
        language, text = "text", "\n".join(names)
    else:
        language, text = _LANGUAGES.get(target.suffix, target.suffix[1:]), target.read_text()
    heading = f"# `{target.relative_to(docs.parent)}`"
    return f"---\nsearch: {{exclude: true}}\n---\n{heading}\n\n`````{language}\n{text}\n`````\n"


def _entries(nav: Any) -> Iterator[str]:
    if isinstance(nav, str):
        yield nav
        return
    for entry in nav.values() if isinstance(nav, dict) else nav:
        yield from _entries(entry)


def _add_to_navigation(nav: Any, uris: list[str]) -> None:
    sections = {title: entries for section in nav for title, entries in section.items()}
    for uri in uris:
        if title := _SECTIONS.get(uri.partition("/")[0]):
            sections[title].append(uri)
