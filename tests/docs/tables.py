"""Reads the tables of a Markdown page."""

import re

from programs import CHECKOUT


def sections(page):
    """The text under each heading of the second level."""
    _, *parts = re.split(r"^## (.*)\n", (CHECKOUT / page).read_text(), flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def rows(text, title):
    """Of the tables whose first column has that title: each name in it, with its row by column."""
    found = []
    for table in re.findall(r"(?:^\|.*\n)+", text, re.MULTILINE):
        titles, _, *lines = (
            list(map(str.strip, each.split("|")[1:-1])) for each in table.splitlines()
        )
        for cells in lines if titles[0] == title else ():
            row = dict(zip(titles, cells, strict=True))
            found += [(name, row) for name in re.findall("`(.*?)`", cells[0])]
    assert len(dict(found)) == len(found), "a name has two rows"
    return dict(found)


def default(row):
    """Its default if that is a value as one would type it, or else None."""
    value = re.fullmatch("`([^`]*)`", row.get("Default", ""))
    return value and value[1]
