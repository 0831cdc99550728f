"""Rewrites an env file. An old value is never deleted: its line is retained or commented out."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from tracelane.onboarding.helicone.edit_buffer import EditBuffer
from tracelane.onboarding.helicone.source_file import HELICONE_KEY_VARIABLE, HELICONE_URL_VARIABLE, MigrationTarget
from tracelane.onboarding.helicone.syntax import SourceSpan
from tracelane.onboarding.helicone.urls import NO_EQUIVALENT_URL_MESSAGE, is_helicone_url, translate_url
from tracelane.onboarding.text_files import API_KEY_VARIABLE, parse_env_bindings

_NOTES_BY_FEATURE_FLAG = {
    "HELICONE_CACHE_ENABLED": "the gateway has no cache",
    "HELICONE_RETRY_ENABLED": "retries are set in tracelane.yaml",
}


@dataclass(frozen=True)
class EnvVariable:
    name: str
    """Empty for a line that does not parse."""
    value: str
    span: SourceSpan


type EnvFiles = dict[EditBuffer, list[EnvVariable]]
type ReaderFinder = Callable[[str], Path | None]
"""Returns a file that may still read the named variable after the migration."""


def parse_env_variables(buffer: EditBuffer) -> Iterator[EnvVariable]:
    offset = 0
    for binding in parse_env_bindings(buffer.source.decode()):
        text = binding.original.string.encode()
        if binding.key or binding.error:
            leading_whitespace_size = len(text) - len(text.lstrip())
            span = SourceSpan(offset + leading_whitespace_size, offset + len(text.rstrip()))
            yield EnvVariable(binding.key or "", binding.value or "", span)
        offset += len(text)


def rewrite_env_file(buffer: EditBuffer, target: MigrationTarget, find_reader: ReaderFinder, has_api_key: bool) -> None:
    """Record the migration's edits in `buffer`.

    `has_api_key` means that an env file in the same directory already sets the gateway's API key.
    """
    variables = list(parse_env_variables(buffer))
    defined_names = {variable.name for variable in variables}
    if has_api_key:
        defined_names.add(API_KEY_VARIABLE)
    for variable in variables:
        name = variable.name
        offset = variable.span.start
        line = buffer.get_text(variable.span)
        new_url = translate_url(variable.value, target.endpoint)
        if name == HELICONE_KEY_VARIABLE or (name == HELICONE_URL_VARIABLE and new_url):
            _comment_out_unless_read(buffer, variable, find_reader(name))
            new_name = target.variable_renames[name]
            new_value = "" if name == HELICONE_KEY_VARIABLE else new_url
            if new_name not in defined_names:
                prefix = "export " if line.startswith("export") else ""
                buffer.insert(offset, f"{prefix}{new_name}={new_value}{buffer.newline}")
        elif new_url and variable.value in line:
            buffer.replace(variable.span, line.replace(variable.value, new_url, 1))
            buffer.add_note(offset, f"make sure that the client which uses {name} sends {API_KEY_VARIABLE}")
        elif is_helicone_url(variable.value) or (name == HELICONE_URL_VARIABLE and variable.value):
            buffer.add_blocker(offset, NO_EQUIVALENT_URL_MESSAGE)
        elif name in _NOTES_BY_FEATURE_FLAG and not find_reader(name):
            buffer.replace(variable.span, _comment_out(line.replace("HELICONE", "TRACELANE", 1)))
            buffer.add_note(offset, _NOTES_BY_FEATURE_FLAG[name])
        elif "HELICONE" in f"{name or line}{variable.value}".upper():
            buffer.add_note(offset, "this still references Helicone")


def _comment_out_unless_read(buffer: EditBuffer, variable: EnvVariable, reader_path: Path | None) -> None:
    if reader_path:
        buffer.add_note(variable.span.start, f"{variable.name} was retained, because {reader_path} may still read it")
    else:
        buffer.replace(variable.span, _comment_out(buffer.get_text(variable.span)))


def _comment_out(text: str) -> str:
    # `str.splitlines` would also split at separators that do not end a line of an env file.
    return "".join(f"# {line.decode()}" for line in text.encode().splitlines(keepends=True))
