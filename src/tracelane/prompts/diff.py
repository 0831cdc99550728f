"""The difference between two prompt versions. Commands import this module without the `gateway` extra."""

from collections.abc import Mapping
from difflib import unified_diff
from typing import Any

_SETTING_LABELS = {"model_pin": "model", "template_variables": "variables"}
_FILE_HEADER_LINE_COUNT = 2


def diff_versions(old_version: Mapping[str, Any], new_version: Mapping[str, Any]) -> list[str]:
    """Return a unified diff of two serialized versions, with no file header and one hunk per changed setting."""
    content_diff = unified_diff(old_version["content"].split("\n"), new_version["content"].split("\n"), lineterm="")
    lines = list(content_diff)[_FILE_HEADER_LINE_COUNT:]
    for field, label in _SETTING_LABELS.items():
        old_value = old_version[field]
        new_value = new_version[field]
        if old_value != new_value:
            lines += [f"@@ {label} @@", f"-{old_value or 'none'}", f"+{new_value or 'none'}"]
    return lines
