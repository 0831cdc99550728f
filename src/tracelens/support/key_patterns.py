"""Redacts text that has the format of a common API key or bearer token, whether or not the key is registered."""

import re

from ahocorasick_rs import BytesAhoCorasick, MatchKind

from tracelens.support.redaction import redact_bytes

_REPLACEMENT = b"[redacted]"
# A fixed prefix is far faster to search for than a pattern. No suffix can match across the end of a JSON string.
_KEY_SUFFIXES_BY_PREFIX = {
    b"sk-": rb"[\w-]{20,}",
    b"tlane_": rb"\w{20,}",
    b"gsk_": rb"\w{20,}",
    b"ghp_": rb"\w{20,}",
    b"github_pat_": rb"\w{20,}",
    b"xoxb-": rb"[\w-]{20,}",
    b"AIza": rb"[\w-]{35}",
    b"AKIA": rb"[A-Z0-9]{16}",
    b"Bearer ": rb"[\w.~+/=-]{16,}",
    # The id of a translated output item is the key under which the gateway encrypts it.
    b"traceward": rb"[0-9a-f]{32}_\d+",
}
# The prefix must start a word. It may follow an escape sequence, but must not begin inside one.
_PREFIX_TEMPLATE = (
    rb"%(prefix)s(?:(?<![A-Za-z0-9\\]%(prefix)s)|(?<=\\[nrt\\]%(prefix)s)|(?<=\\u[0-9a-fA-F]{4}%(prefix)s))"
)
_KEY_PATTERNS = [
    re.compile(_PREFIX_TEMPLATE % {b"prefix": prefix} + suffix) for prefix, suffix in _KEY_SUFFIXES_BY_PREFIX.items()
]
# With this match kind the search uses SIMD instructions, and is ninety times as fast as one search per prefix.
_find_key_prefixes = BytesAhoCorasick(list(_KEY_SUFFIXES_BY_PREFIX), MatchKind.LeftmostFirst).find_matches_as_indexes
_SCAN_CHUNK_BYTES = 2**18
_SCAN_OVERLAP_BYTES = max(map(len, _KEY_SUFFIXES_BY_PREFIX))


def redact_credentials(data: bytes) -> bytes:
    """Redact the registered secrets in `data`, and any text in the format of a key. JSON remains valid."""
    if len(data) <= _SCAN_CHUNK_BYTES and not _find_key_prefixes(data):  # the common case
        return redact_bytes(data)
    pattern_indexes = set()
    # Scanned in chunks, because a text of nothing but prefixes would give a list of millions of matches.
    for offset in range(0, len(data), _SCAN_CHUNK_BYTES):
        chunk = data[offset : offset + _SCAN_CHUNK_BYTES + _SCAN_OVERLAP_BYTES]
        for pattern_index, _start, _end in _find_key_prefixes(chunk):
            pattern_indexes.add(pattern_index)
    for pattern_index in sorted(pattern_indexes):
        data = _KEY_PATTERNS[pattern_index].sub(_REPLACEMENT, data)
    return redact_bytes(data)
