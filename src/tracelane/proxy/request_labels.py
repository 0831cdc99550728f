"""The labels that a client attaches to a call: its end user, session, agent, prompt and business reference."""

import re
from collections.abc import Mapping

from tracelane.conventions import (
    CONVERSATION_ID_ATTRIBUTE,
    CONVERSATION_ID_HEADER,
    PROMPT_HEADER,
    SESSION_ID_HEADER,
    USER_ID_ATTRIBUTE,
    USER_ID_HEADER,
    build_prompt_attributes,
    is_session_id,
)
from tracelane.traces.content_policy import ContentPolicy
from tracelens.llm.json_values import JsonObject, as_dict, as_str, try_parse_json

BUSINESS_REFERENCE_ATTRIBUTE = "tracelane.business_reference"

# A later header takes precedence. The first three are Codex's and Claude Code's.
_ATTRIBUTES_BY_HEADER = {
    "session-id": CONVERSATION_ID_ATTRIBUTE,
    "session_id": CONVERSATION_ID_ATTRIBUTE,
    "x-claude-code-session-id": CONVERSATION_ID_ATTRIBUTE,
    SESSION_ID_HEADER: CONVERSATION_ID_ATTRIBUTE,
    CONVERSATION_ID_HEADER: CONVERSATION_ID_ATTRIBUTE,
    "x-agent-id": "gen_ai.agent.id",
    "x-business-reference": BUSINESS_REFERENCE_ATTRIBUTE,
}
_USER_FIELDS = frozenset({"user", "safety_identifier", "metadata"})
_CLAUDE_CODE_USER_ID = re.compile(
    r"user_(?P<device_id>[0-9a-f]{64})_account_(?P<account_uuid>[0-9a-f-]*)_session_(?P<session_id>[0-9a-f-]+)"
)


def decode_labels(headers: Mapping[str, str], body: JsonObject, policy: ContentPolicy) -> dict[str, str]:
    """Return the labels of a request as span attributes. A header takes precedence over the body."""
    labels = _decode_body_labels(body)
    # Each of these has the format of a session id: up to 256 printable ASCII characters.
    for header, attribute in _ATTRIBUTES_BY_HEADER.items():
        if header in headers and is_session_id(headers[header]):
            labels[attribute] = headers[header]
    if user_id := headers.get(USER_ID_HEADER):
        labels[USER_ID_ATTRIBUTE] = _decode_utf8_header(user_id)
    if PROMPT_HEADER in headers and is_session_id(headers[PROMPT_HEADER]):
        # Split first, because `name@version` can resemble an email address.
        for attribute, value in build_prompt_attributes(headers[PROMPT_HEADER]).items():
            labels[attribute] = policy.redact_text(value)
    return labels


def _decode_body_labels(body: JsonObject) -> dict[str, str]:
    if _USER_FIELDS.isdisjoint(body):
        return {}
    user_id = body.get("user") or body.get("safety_identifier") or as_dict(body.get("metadata")).get("user_id")
    if not user_id or type(user_id) not in (str, int):
        return {}
    return _decode_claude_code_labels(str(user_id)) or {USER_ID_ATTRIBUTE: str(user_id)}


def _decode_claude_code_labels(user_id: str) -> dict[str, str]:
    """Split Claude Code's `metadata.user_id`, a JSON object or a joined string, which differs in every session."""
    if user_id.startswith("{"):
        fields = as_dict(try_parse_json(user_id))
    else:
        match = _CLAUDE_CODE_USER_ID.fullmatch(user_id)
        fields = match.groupdict() if match else {}
    labels = {}
    if account_id := as_str(fields.get("account_uuid") or fields.get("device_id")):
        labels[USER_ID_ATTRIBUTE] = account_id
        if is_session_id(as_str(fields.get("session_id"))):
            labels[CONVERSATION_ID_ATTRIBUTE] = fields["session_id"]
    return labels


def _decode_utf8_header(value: str) -> str:
    """Return the text that the client encoded, so that erasure finds it by the same id. `value` was read as Latin-1."""
    try:
        return value.encode("latin-1").decode()
    except UnicodeError:
        return value
