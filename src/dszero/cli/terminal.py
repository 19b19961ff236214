"""Text from a file, on its way to a terminal."""


def printable(text: str) -> str:
    """Without the control characters that a terminal would obey."""
    return "".join(char if char.isprintable() or char in "\n\t" else "\ufffd" for char in text)
