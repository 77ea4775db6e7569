"""Text that came from a user's file, made safe to show."""


def printable(text: object) -> str:
    """Spell out control characters, so that a column or file name cannot steer a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))
