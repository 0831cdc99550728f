"""Header and span attribute names that the SDK, the commands and the gateway share."""

API_KEY_HEADER = "x-tracelane-api-key"
CONVERSATION_ID_HEADER = "x-conversation-id"
SESSION_ID_HEADER = "x-session-id"
USER_ID_HEADER = "x-user-id"
PROMPT_HEADER = "x-tracelane-prompt"
TRACE_ID_HEADER = "x-trace-id"
TRACEPARENT_HEADER = "traceparent"
LEDGER_FIRST_SEQ_HEADER = "x-ledger-first-seq"
LEDGER_LAST_SEQ_HEADER = "x-ledger-last-seq"

CONVERSATION_ID_ATTRIBUTE = "gen_ai.conversation.id"
USER_ID_ATTRIBUTE = "user.id"
PROMPT_NAME_ATTRIBUTE = "gen_ai.prompt.name"
PROMPT_VERSION_ATTRIBUTE = "gen_ai.prompt.version"
KEY_ID_ATTRIBUTE = "tracelane.key_id"

MAX_SESSION_ID_LENGTH = 256


def is_session_id(text: str) -> bool:
    return 0 < len(text) <= MAX_SESSION_ID_LENGTH and text.isascii() and text.isprintable()


def build_prompt_attributes(label: str) -> dict[str, str]:
    """Return the span attributes for `label`, which is `name@version` or only `name`."""
    name, separator, version = label.partition("@")
    if not separator:
        return {PROMPT_NAME_ATTRIBUTE: name}
    return {PROMPT_NAME_ATTRIBUTE: name, PROMPT_VERSION_ATTRIBUTE: version}
