"""Wording shared by the messages about data."""

from collections.abc import Sequence


def some(things: Sequence[object], limit: int = 6) -> str:
    """The first few things, and how many more there are."""
    shown = ", ".join(map(str, things[:limit]))
    return shown if len(things) <= limit else f"{shown} and {len(things) - limit} more"
