"""Shortening a text that people will read."""

ELLIPSIS = "…"
_LONGEST_WORD = 30  # A longer run of letters is cut anywhere, as in a script that has no spaces.


def shortened(text: str, limit: int) -> str:
    """At most `limit` characters. A longer text is cut between words, and ends in an ellipsis."""
    if len(text) <= limit:
        return text
    space = max(text.rfind(gap, max(1, limit - _LONGEST_WORD), limit) for gap in " \n")
    return text[: space if space > 0 else limit - 1].rstrip() + ELLIPSIS
