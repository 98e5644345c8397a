"""Writes what the tables stand for. The build asks for the sources, `make format` for the docs."""

import argparse
from pathlib import Path

from codegen import cpp, listings
from codegen.operators import read_operators
from codegen.vendor_functions import read_vendor_functions


def write(path: Path, text: str) -> None:
    """Leaves an equal file alone, so that nothing is compiled again."""
    if not path.exists() or path.read_text() != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("sources").add_argument("folder", type=Path)
    commands.add_parser("docs").add_argument("file", type=Path)
    arguments = parser.parse_args()
    sections = read_operators()
    rows = [row for section in sections for row in section.rows]
    if arguments.command == "docs":
        write(arguments.file, listings.docs(sections))
        return
    write(arguments.folder / "ops/cann/vendor.h", cpp.declarations(read_vendor_functions()))
    write(arguments.folder / "ops/cann/table.cpp", cpp.table(rows))
    write(arguments.folder / "_cases.py", listings.cases(rows))


main()
