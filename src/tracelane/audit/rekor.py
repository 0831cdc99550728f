"""A client that adds entries to a Rekor v2 transparency log."""

import asyncio
import logging
import time

import aiohttp
import msgspec

from tracelane.ledger.records import InclusionProof, LogEntry, SignedNote
from tracelane.ledger.transparency import HashedRekord, LogCheckpoint

_logger = logging.getLogger("tracelane")

# Rekor responds only after it has published a checkpoint, and recommends this timeout.
_DEFAULT_TIMEOUT_SECONDS = 20.0
_CIRCUIT_OPEN_SECONDS = 30.0
_MAX_RESPONSE_BYTES = 2**17


class _ResponseProof(msgspec.Struct):
    checkpoint: dict[str, str]
    hashes: list[str] = []


class _CreateEntryResponse(msgspec.Struct, rename="camel"):
    """Protobuf's JSON mapping omits zeros and empty lists, so those fields have defaults."""

    canonicalized_body: str
    inclusion_proof: _ResponseProof
    log_index: str = "0"


class RekorClient:
    def __init__(self, url: str, session: aiohttp.ClientSession) -> None:
        self._url = url
        self._session = session
        self._circuit_open_until = 0.0
        self.timeout_seconds = _DEFAULT_TIMEOUT_SECONDS

    async def add_entry(self, rekord: HashedRekord) -> LogEntry | None:
        """Return the log's entry for `rekord`, or None if the request fails or the circuit breaker is open."""
        if time.monotonic() < self._circuit_open_until:
            return None
        try:
            async with asyncio.timeout(self.timeout_seconds):
                body = await self._post_entry(rekord)
                return self._parse_entry(body, rekord)
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            self._circuit_open_until = time.monotonic() + _CIRCUIT_OPEN_SECONDS
            reason = ascii(str(error)[:200] or "timed out")
            _logger.warning(
                "Rekor failed (%s), so for %d s batches are signed but not anchored.", reason, _CIRCUIT_OPEN_SECONDS
            )
            return None

    async def _post_entry(self, rekord: HashedRekord) -> bytes:
        url = f"{self._url}/api/v2/log/entries"
        body = b""
        async with self._session.post(url, json=rekord.build_request(), allow_redirects=False) as response:
            if response.status not in (200, 201):
                raise ValueError(f"HTTP status {response.status}")
            async for chunk in response.content.iter_any():
                body += chunk
                if len(body) > _MAX_RESPONSE_BYTES:
                    raise ValueError(f"the response exceeds {_MAX_RESPONSE_BYTES} bytes")
        return body

    def _parse_entry(self, body: bytes, rekord: HashedRekord) -> LogEntry:
        """Parse and verify the response. An invalid entry would be signed permanently, and fail every export."""
        response = msgspec.json.decode(body, type=_CreateEntryResponse)
        signed_note = SignedNote(response.inclusion_proof.checkpoint.get("envelope", ""))
        checkpoint = LogCheckpoint.parse(signed_note.envelope)
        # Rekor v2 specifies that clients ignore the index and tree size inside the proof.
        proof = InclusionProof(response.log_index, str(checkpoint.tree_size), response.inclusion_proof.hashes)
        entry = LogEntry(self._url, response.log_index, response.canonicalized_body, proof, signed_note)
        if HashedRekord.from_entry(entry, rekord.root) != rekord:
            raise ValueError("the entry in the response differs from the request")
        checkpoint.verify_inclusion(entry)
        return entry
