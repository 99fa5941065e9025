"""How figures are written for people, in the terminal and on the pages."""

from datetime import datetime

ABSENT = "–"

FIGURES = {
    "unanswered_share": "Unanswered",
    "tool_error_share": "Tool errors",
    "cut_off_share": "Cut off",
    "mean_seconds": "Seconds",
    "mean_tokens": "Tokens",
    "thumbs_down_share": "Thumbs down",
}
"""The headings of what is known of all turns without a judge."""


def percent(share: float | None) -> str:
    """Never rounds a share to all or none when it is not."""
    if share is None:
        return ABSENT
    if share in (0, 1):
        return f"{share:.0%}"
    if share < 0.001:
        return "<0.1%"
    return ">99.9%" if 0.999 < share < 1 else f"{share:.1%}"


def interval(low: float | None, high: float | None) -> str:
    if low is None or high is None:
        return ABSENT
    return "exact" if low == high else f"{percent(low)} to {percent(high)}"


def points(difference: float) -> str:
    """The difference of two shares, in percentage points."""
    return f"{100 * difference:+z.1f}"


def number(value: float | None) -> str:
    return ABSENT if value is None else f"{value:,.2f}".rstrip("0").removesuffix(".")


def figure(value: float | None, name: str) -> str:
    """The value of one of `FIGURES`, or of a pass rate."""
    if name == "mean_tokens" and value is not None:
        return number(round(value))
    return number(value) if name.startswith("mean_") else percent(value)


def counted(amount: float, noun: str) -> str:
    whole = round(amount)
    return f"{whole:,} {noun}{'' if whole == 1 else 's'}"


def when(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S}".removesuffix(":00")
