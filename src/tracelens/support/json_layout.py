"""Adjusts the layout of indented JSON."""

import re

_NUMBER_ARRAY_PATTERN = re.compile(rb"\[\n[-+.,\de\snul]*+\]")


def collapse_number_arrays(indented_json: bytes) -> bytes:
    """Put each array of numbers and nulls on one line. A JSON string has no raw line break, so none can match."""
    return _NUMBER_ARRAY_PATTERN.sub(lambda match: match[0].translate(None, b"\n "), indented_json)
