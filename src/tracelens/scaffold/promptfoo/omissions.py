"""The list of what an import could not convert."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tracelens.support.formatting import format_list


class UnsupportedError(Exception):
    """A part of the config has no equivalent. The message names the part, and what to use instead."""


class Omissions:
    def __init__(self) -> None:
        self._locations_by_message: dict[str, dict[str, None]] = defaultdict(dict)

    def add(self, message: str, location: str) -> None:
        self._locations_by_message[message][location] = None

    def add_unknown_keys(self, fields: Mapping[str, Any], handled_keys: Collection[str], location: str) -> None:
        for key, value in fields.items():
            if key not in handled_keys and value not in (None, "", [], {}):
                self.add(f"the setting {key}", location)

    @contextmanager
    def catch(self, location: str, prefix: str = "") -> Iterator[None]:
        """Record and suppress an `UnsupportedError` of the block."""
        try:
            yield
        except UnsupportedError as error:
            self.add(f"{prefix}{error}", location)

    def format_lines(self) -> list[str]:
        return [
            f"{message} (in {format_list(list(locations))})"
            for message, locations in self._locations_by_message.items()
        ]
