"""Makes text from users, boards and files safe to show."""


def printable(text: str, keep_newlines: bool = False) -> str:
    """Spell out, as Python does, each character that a terminal would obey or could not show."""
    return "".join(
        character
        if character.isprintable() or (keep_newlines and character == "\n")
        else character.encode("unicode_escape").decode("ascii")
        for character in text
    )
