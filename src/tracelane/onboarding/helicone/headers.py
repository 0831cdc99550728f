"""Rewrites Helicone's request headers."""

from tracelane.conventions import API_KEY_HEADER, SESSION_ID_HEADER
from tracelane.onboarding.helicone.source_file import SourceFile
from tracelane.onboarding.helicone.syntax import KeyValueGroup, KeyValuePair, SourceSpan
from tracelane.onboarding.text_files import API_KEY_VARIABLE

PROVIDER_AUTH_HEADERS = ("authorization", "x-api-key", "api-key")
_DEFAULT_TARGET_URLS = ("https://api.openai.com", "https://api.anthropic.com")


def rewrite_headers(file: SourceFile, group: KeyValueGroup) -> None:
    if auth_header := group.find_pair("helicone-auth"):
        _rewrite_auth_header(file, group, auth_header)
    if session_header := group.find_pair("helicone-session-id"):
        _rename_header(file, session_header, SESSION_ID_HEADER)
    if target_header := group.find_pair("helicone-target-url"):
        _remove_default_target_header(file, group, target_header)


def _rewrite_auth_header(file: SourceFile, group: KeyValueGroup, header: KeyValuePair) -> None:
    # The gateway supplies the provider's API key, so the client no longer sends it.
    provider_key_headers = [pair for pair in group.pairs if pair.name.lower() in PROVIDER_AUTH_HEADERS]
    for provider_key_header in provider_key_headers:
        file.register_secrets(provider_key_header.value)
        file.buffer.remove_item(provider_key_header.span)
    uses_bearer = group.is_complete and (bool(provider_key_headers) or _is_client_headers_option(file, group.span))
    # The gateway reads `API_KEY_HEADER` first, so it works whichever other headers the client merges in.
    _rename_header(file, header, "Authorization" if uses_bearer else API_KEY_HEADER)
    _rewrite_auth_value(file, header.value, uses_bearer)


def _rewrite_auth_value(file: SourceFile, value: SourceSpan, uses_bearer: bool) -> None:
    file.sends_api_key = True
    file.register_secrets(value)
    key_expression = file.find_api_key_expression(value)
    if key_expression and uses_bearer and "Bearer " in file.buffer.get_text(value):
        return
    if not key_expression:
        if file.resolve_string(value) is None:
            file.buffer.add_note(
                value.start,
                f"the API key had an unknown source, and is now read from {API_KEY_VARIABLE} in the environment",
            )
        key_expression = file.generate_api_key_read(value.start)
    file.buffer.replace(value, file.language.format_string("Bearer " if uses_bearer else "", key_expression))


def _remove_default_target_header(file: SourceFile, group: KeyValueGroup, header: KeyValuePair) -> None:
    url = file.resolve_string(header.value) or ""
    is_default_target = url.rstrip("/").removesuffix("/v1") in _DEFAULT_TARGET_URLS
    is_list_item = header.span != group.span
    if is_default_target and is_list_item:
        file.buffer.remove_item(header.span)


def _is_client_headers_option(file: SourceFile, headers: SourceSpan) -> bool:
    """Return whether `headers` is the value of a client option that overrides the client's `Authorization`."""
    options = (group.find_pair("defaultheaders", "extraheaders") for group in file.syntax.groups)
    return any(option and option.value == headers for option in options)


def _rename_header(file: SourceFile, header: KeyValuePair, new_name: str) -> None:
    file.buffer.replace(header.key, file.buffer.get_text(header.key).replace(header.name, new_name))
