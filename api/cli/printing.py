"""Makes text safe for a terminal."""

import unicodedata


def printable(text: str, also: str = "") -> str:
    """Escapes control characters, which steer a terminal, and surrogates, which cannot print."""
    return "".join(
        repr(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cs") and c not in also else c
        for c in text
    )
