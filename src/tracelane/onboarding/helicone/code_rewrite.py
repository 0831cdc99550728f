"""Rewrites one source file, either completely or not at all."""

import re

from tracelane.onboarding.helicone.clients import rewrite_client_options, rewrite_import
from tracelane.onboarding.helicone.edit_buffer import EditBuffer
from tracelane.onboarding.helicone.headers import rewrite_headers
from tracelane.onboarding.helicone.languages import SourceLanguage
from tracelane.onboarding.helicone.source_file import MigrationTarget, SourceFile
from tracelane.onboarding.helicone.syntax import SourceParseError, SourceSpan
from tracelane.onboarding.helicone.urls import NO_EQUIVALENT_URL_MESSAGE, is_helicone_url, translate_url
from tracelane.onboarding.text_files import API_KEY_VARIABLE

_OTHER_PROVIDER_MESSAGE = "this header sends calls to another provider. Add that to tracelane.yaml, and use its alias"
# A file is skipped if one of these headers remains in it after the rewrite.
_SKIP_REASONS_BY_HEADER = {
    "helicone-auth": "this header is not set in a way that could be rewritten",
    "helicone-target-url": _OTHER_PROVIDER_MESSAGE,
    "helicone-openai-api-base": _OTHER_PROVIDER_MESSAGE,
}
_HELICONE_REFERENCE_PATTERN = re.compile(
    rb"(?P<header>(?<=[\"'`])(?i:helicone)-[A-Za-z])|\bHELICONE_\w+|helicone\.ai|k-helicone|[\"'`]helicone[\"'`/]"
)


def rewrite_source_file(buffer: EditBuffer, language: SourceLanguage, target: MigrationTarget) -> SourceFile | None:
    """Record the migration's edits in `buffer`. Return the parsed file, or None if it does not parse."""
    try:
        file = SourceFile(buffer, language, target)
    except SourceParseError as error:
        preceding_lines = buffer.source.splitlines(keepends=True)[: error.line_number - 1]
        buffer.skip(sum(map(len, preceding_lines)), str(error))
        return None
    for statement in file.syntax.imports:
        rewrite_import(file, statement)
    for group in file.syntax.groups:
        rewrite_client_options(file, group)
        rewrite_headers(file, group)
    _rename_env_variables(file)
    _rewrite_urls(file)
    _check_remaining_headers(file)
    if buffer.has_edits:
        _validate_edits(file)
    _report_remaining_references(file)
    return file


def _rename_env_variables(file: SourceFile) -> None:
    for access in file.syntax.env_accesses:
        old_name = file.buffer.get_text(access.name)
        new_name = file.target.variable_renames.get(old_name)
        if not new_name:
            continue
        if access.is_write:
            file.buffer.skip(access.name.start, f"it sets {old_name} itself. Move the value to an env file")
        if access.expression and new_name == API_KEY_VARIABLE:
            file.register_secrets(access.expression)
        file.buffer.replace(access.name, f"{new_name}: {old_name}" if access.is_shorthand else new_name)


def _rewrite_urls(file: SourceFile) -> None:
    buffer = file.buffer
    for literal in file.syntax.string_literals:
        old_url = buffer.get_text(literal.span)
        if not is_helicone_url(old_url) or buffer.is_edited(literal.span):
            continue
        offset = literal.span.start
        new_url = translate_url(old_url, file.target.endpoint, literal.has_suffix)
        if not new_url:
            buffer.skip(offset, NO_EQUIVALENT_URL_MESSAGE)
            continue
        buffer.replace(literal.span, new_url)
        if not file.sends_api_key:
            buffer.add_note(offset, f"make sure that the client which uses this URL sends {API_KEY_VARIABLE}")
        if "ai-gateway" in old_url:
            buffer.add_note(offset, "a model named like model/provider needs an alias in tracelane.yaml")


def _check_remaining_headers(file: SourceFile) -> None:
    for literal in file.syntax.string_literals:
        skip_reason = _SKIP_REASONS_BY_HEADER.get(file.buffer.get_text(literal.span).lower())
        if skip_reason and not file.buffer.is_edited(literal.span):
            file.buffer.skip(literal.span.start, skip_reason)


def _validate_edits(file: SourceFile) -> None:
    """Skip `file` if its edits would delete a comment or produce invalid syntax."""
    buffer = file.buffer
    for comment in file.syntax.comments:
        if buffer.is_edited(comment):
            buffer.skip(comment.start, "this comment is inside code that would be removed. Move it, and run this again")
    try:
        file.language.validate_syntax(buffer.render().removeprefix(buffer.byte_order_mark))
    except SourceParseError:
        buffer.skip(0, "the rewritten code would not parse")


def _report_remaining_references(file: SourceFile) -> None:
    buffer = file.buffer
    local_names = set(file.values_by_name)
    for statement in file.syntax.imports:
        local_names.update(statement.names)
    for match in _HELICONE_REFERENCE_PATTERN.finditer(buffer.source):
        span = SourceSpan(*match.span())
        if buffer.get_text(span) in local_names or buffer.is_edited(span):
            continue
        if not any(span in comment for comment in file.syntax.comments):
            message = "the gateway ignores this header" if match["header"] else "this still references Helicone"
            buffer.add_note(span.start, message)
