"""Reads from a provider's rejection of a translated request which options would avoid it."""

import re
from dataclasses import replace

from tracelens.llm.codec import CHAT_SIGNATURE_PREFIX
from tracelens.llm.error_bodies import parse_context_overflow
from tracelens.llm.openai_chat import OpenAIChatCodec, is_max_tokens_rejection, is_stream_usage_rejection
from tracelens.llm.openai_chat_encoder import CALL_STATE_PREFIX
from tracelens.llm.translation.adjustments import TranslationOptions
from tracelens.llm.translation.translator import Translation

# With less, the client should get the overflow error, at which it can shorten the conversation.
_MIN_REMAINING_TOKENS = 2048
# The wordings of OpenAI, Anthropic, DeepSeek and Groq.
_TOKEN_LIMIT_REJECTION = re.compile(
    r"max_\w*tokens.{0,80}?(?:supports at most |\d > |is \[1, |less than or equal to `?)(\d{1,9})"
)
_EFFORT_REJECTION = re.compile(r"effort|does not support thinking|thinking\.type", re.IGNORECASE)
_VALUE_REJECTION = re.compile(r"\b(?:none|disabled|minimal|low|medium|high|xhigh|max|values?)\b")
_REASONING_REJECTION = re.compile(r"signature.{0,20}thinking|bound to a different conversation|\.reasoning\w*['\" ]")
# Gemini and DeepSeek require reasoning with each earlier tool call. The first value is Gemini's documented substitute.
_SIGNATURES_BY_REJECTION = {
    "missing a thought_signature": CALL_STATE_PREFIX
    + '{"google": {"thought_signature": "skip_thought_signature_validator"}}',
    "in the thinking mode must be passed back": f"{CHAT_SIGNATURE_PREFIX}reasoning_content",
}
_CALL_ID_REJECTION = "with a length of 9"  # Mistral's
_SCHEMA_REJECTION = re.compile(r"strict|schema|grammar|tools\.\d+\.custom:", re.IGNORECASE)


def revise_options(translation: Translation, status: int, error_message: str) -> TranslationOptions | None:
    """Return options with which a rejected request can succeed, or None. A sequence of revisions is finite."""
    if status not in (400, 422):
        return None
    options = translation.options
    body = translation.provider_body
    token_limit = body.get("max_tokens") or body.get("max_completion_tokens") or 0
    if overflow := parse_context_overflow(error_message):
        remaining_tokens = overflow.context_window - overflow.input_tokens
        if options.remaining_context_tokens:  # vLLM may report only a lower bound of the input
            remaining_tokens = min(remaining_tokens, token_limit // 2)
        is_usable = _MIN_REMAINING_TOKENS <= remaining_tokens < token_limit
        return replace(options, remaining_context_tokens=remaining_tokens) if is_usable else None
    if match := _TOKEN_LIMIT_REJECTION.search(error_message):
        return replace(options, max_output_tokens=int(match[1])) if 0 < int(match[1]) < token_limit else None
    if translation.has_reasoning and _REASONING_REJECTION.search(error_message):
        return replace(options, accepts_reasoning=False)
    if isinstance(translation.provider_codec, OpenAIChatCodec):
        return _revise_chat_options(translation, status, error_message)
    return _revise_messages_options(translation, error_message)


def _revise_chat_options(translation: Translation, status: int, error_message: str) -> TranslationOptions | None:
    options = translation.options
    body = translation.provider_body
    if "stream_options" in body and is_stream_usage_rejection(status, error_message.encode(errors="replace")):
        return replace(options, accepts_stream_options=False)
    if "verbosity" in body and "verbosity" in error_message:
        return replace(options, accepts_verbosity=False)
    if "max_tokens" in body and is_max_tokens_rejection(status, error_message):
        return replace(options, use_max_completion_tokens=True)
    if _CALL_ID_REJECTION in error_message and not options.requires_short_call_ids:
        return replace(options, requires_short_call_ids=True)
    for rejection, signature in _SIGNATURES_BY_REJECTION.items():
        if rejection in error_message and options.required_signature is None:
            return replace(options, required_signature=signature)
    return _revise_effort(options, body.get("reasoning_effort"), error_message)


def _revise_messages_options(translation: Translation, error_message: str) -> TranslationOptions | None:
    options = translation.options
    settings = translation.settings
    has_optional_schema = (
        "format" in translation.provider_body.get("output_config", ()) and not settings.is_schema_strict
    )
    can_relax = has_optional_schema or any(tool.is_strict for tool in settings.tools)
    if can_relax and _SCHEMA_REJECTION.search(error_message):
        return replace(options, accepts_schemas=False)
    # An explicit `thinking` is already in Anthropic's terms, so its rejection is for the client to read.
    return None if settings.thinking else _revise_effort(options, settings.reasoning_effort, error_message)


def _revise_effort(options: TranslationOptions, effort: str | None, error_message: str) -> TranslationOptions | None:
    if effort is None or not _EFFORT_REJECTION.search(error_message):
        return None
    if _VALUE_REJECTION.search(error_message):
        return replace(options, rejected_efforts=options.rejected_efforts | {effort})
    return replace(options, accepts_effort=False)
