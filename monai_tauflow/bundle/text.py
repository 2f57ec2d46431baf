r"""Keeping users' words from being run by MONAI.

Its parser reads metadata as it reads configs: a leading `$` is Python, a leading `@` or `%` a reference, either of
those before `#` or `::` a relative reference, and the key `_target_` a class to build. It has no escape of its own,
so those characters are stored as `\x24`, `\x40`, `\x25` and `\x5f`.
"""

import re
from collections.abc import Callable
from typing import Any

ACTIVE = re.compile(r"^[$@%]|[@%](?=[#:])|^_(?=target_$)|\\(?=x[0-9a-f]{2})")
ESCAPED = re.compile(r"\\x([0-9a-f]{2})")


def escape(content: Any) -> Any:
    """A copy of JSON `content` in which MONAI takes every string for plain text."""
    return _each_string(content, lambda text: ACTIVE.sub(lambda found: f"\\x{ord(found[0]):02x}", text))


def unescape(content: Any) -> Any:
    return _each_string(content, lambda text: ESCAPED.sub(lambda found: chr(int(found[1], 16)), text))


def _each_string(content: Any, change: Callable[[str], str]) -> Any:
    if isinstance(content, dict):
        return {_each_string(key, change): _each_string(value, change) for key, value in content.items()}
    if isinstance(content, list | tuple):
        return [_each_string(value, change) for value in content]
    return change(content) if isinstance(content, str) else content
