"""The bit matrix of a text index segment: a row for each hash bucket of byte n-grams, a column for each block of text.

A block can contain a string only if its bit is set in the bucket of each of the string's n-grams.
This module imports NumPy, so a store that is too small for a segment never imports it.
"""

from collections.abc import Mapping, Sequence
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

# These constants are part of the stored format.
ROW_BYTES = 32
_BUCKET_BITS = 17
_BUCKET_COUNT = 2**_BUCKET_BITS
# Trigrams serve short strings. 5-grams cross word boundaries, and tell long numbers apart.
_MULTIPLIERS_BY_NGRAM_BYTES = {3: 0x9E3779B97F4A7C15, 5: 0xC2B2AE3D27D4EB4F}
_WINDOW_BYTES = 8
_CHUNK_BYTES = 2**18


def build_matrix(blocks: Sequence[Mapping[str, bytes]]) -> bytes:
    """Return the rows of the matrix for `blocks`, each of which has its text by tenant id."""
    byte_columns = np.zeros((ROW_BYTES, _BUCKET_COUNT), np.uint8)
    for block_index, texts_by_tenant in enumerate(blocks):
        byte_index, bit_index = divmod(block_index, 8)
        column = np.zeros(_BUCKET_COUNT, np.uint8)
        for tenant_id, text in texts_by_tenant.items():
            for offset in range(0, len(text), _CHUNK_BYTES):
                for buckets in _hash_ngrams(tenant_id, text[offset : offset + _CHUNK_BYTES + _WINDOW_BYTES]):
                    column[buckets] = 1 << bit_index
        byte_columns[byte_index] |= column
    return byte_columns.T.tobytes()


def list_buckets(tenant_id: str, text: bytes) -> list[int]:
    """Return the distinct buckets of the n-grams of `text`, starting with every third 5-gram, which cover it."""
    trigrams, fivegrams = (buckets.tolist() for buckets in _hash_ngrams(tenant_id, text))
    return list(dict.fromkeys(fivegrams[::3] + fivegrams[-1:] + fivegrams + trigrams))


def _hash_ngrams(tenant_id: str, text: bytes) -> list[NDArray[np.int64]]:
    # The tenant is part of the hash, so that other tenants' text rarely makes a block a candidate.
    salt = np.uint64(crc32(tenant_id.encode()) % _BUCKET_COUNT)
    # Overlapping 8-byte integers, one at each offset, whose low bytes are the n-grams.
    windows = np.ndarray((len(text),), "<u8", text + bytes(_WINDOW_BYTES), strides=(1,))
    bucket_arrays = []
    for ngram_bytes, multiplier in _MULTIPLIERS_BY_NGRAM_BYTES.items():
        hashes = windows[: max(len(text) - ngram_bytes + 1, 0)] & np.uint64(256**ngram_bytes - 1)
        hashes *= np.uint64(multiplier)
        hashes >>= np.uint64(64 - _BUCKET_BITS)
        hashes ^= salt
        bucket_arrays.append(hashes.view(np.int64))
    return bucket_arrays
