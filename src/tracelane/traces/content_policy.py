"""The policy through which all text passes before it is stored in a span or a ledger event."""

import copy
import re
from collections.abc import Mapping
from typing import Any, Self

from tracelane.conventions import MAX_SESSION_ID_LENGTH
from tracelane.providers.content_config import ContentConfig
from tracelane.traces.metadata_allowlist import MetadataAllowlist
from tracelane.traces.pseudonyms import compute_pseudonym
from tracelane.traces.redaction import encode_redacted_json, sanitize_text

_ERROR_CODE = re.compile(r"[\w.:/-]{1,80}", re.ASCII)


class ContentPolicy:
    """Redacts credentials, and applies the settings in `config`. It is safe to use from several threads."""

    def __init__(self, config: ContentConfig, pseudonym_key: str) -> None:
        self.stores_content = config.trace_content
        self._allowlist = None if config.trace_content else MetadataAllowlist(config.trace_attributes)
        self._pseudonym_key = pseudonym_key
        self._masker = None
        if config.redact:
            from tracelane.traces.masking import Masker  # imports RE2 and the phone number metadata

            self._masker = Masker(config.redact)

    def copy_for_batch(self) -> Self:
        """Return a policy for the spans of one request, which share a limit on the work of masking."""
        policy = copy.copy(self)
        policy._masker = self._masker and self._masker.copy_for_batch()
        return policy

    def filter_attributes(self, attributes: dict[str, Any]) -> dict[str, Any]:
        """Return the attributes that may be stored. Their values still need `encode_json`."""
        return self._allowlist.filter_attributes(attributes) if self._allowlist else attributes

    def encode_attributes(self, attributes: dict[str, Any]) -> str:
        return self.encode_json(self.filter_attributes(attributes))

    def encode_json(self, value: Any) -> str:
        """Return `value` as redacted JSON."""
        encoded_json = encode_redacted_json(value)
        return self._masker.mask_json(encoded_json) if self._masker else encoded_json

    def redact_text(self, text: str) -> str:
        """Return a label, such as a business reference, as it may be stored."""
        text = sanitize_text(text)
        return self._masker.mask_text(text) if self._masker else text

    def redact_content(self, text: str | None) -> str | None:
        """Return text that can quote a message, such as an error, as it may be stored, or None if it may not."""
        return self.redact_text(text) if text and self.stores_content else None

    def filter_error_code(self, code: str | None) -> str | None:
        """Return a provider's error code. Without content, return None for free text, which can quote a message."""
        return code if self.stores_content or (code and _ERROR_CODE.fullmatch(code)) else None

    def filter_name(self, name: str, metadata: Mapping[str, Any]) -> str:
        """Return the name that a span or event with the filtered attributes `metadata` may have."""
        return self._allowlist.filter_name(name, metadata) if self._allowlist else name

    def encode_id(self, tenant_id: str, raw_id: str | None) -> str | None:
        """Return the user or session id `raw_id`, or its pseudonym if redaction or truncation would change it."""
        if not raw_id:
            return None
        if len(raw_id) <= MAX_SESSION_ID_LENGTH and self.redact_text(raw_id) == raw_id:
            return raw_id
        return compute_pseudonym(self._pseudonym_key, tenant_id, raw_id)
