"""Plans the migration of a project, without writing any file.

Source files are rewritten first, each in isolation. The cross-file analyses then skip the files that are unsafe to
migrate, and the files that depend on those. Env files come last, because a skipped file still needs its variables.
"""

import os
import re
from functools import cache, partial
from itertools import chain
from pathlib import Path

from tracelane.onboarding.helicone.code_rewrite import rewrite_source_file
from tracelane.onboarding.helicone.discovery import SourceTree, is_env_file, mentions_helicone
from tracelane.onboarding.helicone.edit_buffer import EditBuffer
from tracelane.onboarding.helicone.env_rewrite import EnvFiles, EnvVariable, parse_env_variables, rewrite_env_file
from tracelane.onboarding.helicone.languages import LANGUAGES_BY_SUFFIX
from tracelane.onboarding.helicone.source_file import (
    HELICONE_KEY_VARIABLE,
    HELICONE_URL_VARIABLE,
    MigrationTarget,
    SourceFile,
)
from tracelane.onboarding.helicone.symbol_index import SymbolIndex
from tracelane.onboarding.helicone.taint_analysis import check_api_key_flows
from tracelane.onboarding.helicone.unsupported_routes import check_routes
from tracelane.onboarding.helicone.url_analysis import FileDependencies, UrlAnalyzer
from tracelane.onboarding.helicone.urls import contains_helicone_url, is_helicone_url, translate_url
from tracelane.onboarding.text_files import API_KEY_VARIABLE, GATEWAY_URL_VARIABLE
from tracelens.support.redaction import register_probable_secret
from tracelens.support.secret_detection import is_secret_name

_FALLBACK_URL_VARIABLE = "TRACELANE_BASE_URL"
_AUTH_HEADER_PATTERN = re.compile(rb"helicone-auth", re.IGNORECASE)
_HELICONE_KEY_PATTERN = re.compile(rb"[.\"']HELICONE_API_KEY|[sp]k-helicone")
_URL_LITERAL_PATTERN = re.compile(rb"[\"'`]https?://")
_WRAPPER_CLASS_PATTERN = re.compile(rb"\bHelicone\w*OpenAI\b")
# Helicone's packages and LiteLLM's callback read HELICONE_API_KEY without the project's code naming it.
_IMPLICIT_KEY_READ_PATTERN = re.compile(rb"[\"']helicone[\"'/]")


def plan_migration(root: Path, endpoint: str) -> tuple[SourceTree, MigrationTarget]:
    """Scan the project at `root`. Return its files, with the edits that make them use the gateway at `endpoint`."""
    tree = SourceTree(root.resolve())
    tree.scan()
    text_buffers = [buffer for buffer in tree.buffers if _check_encoding(buffer)]
    env_files = {buffer: list(parse_env_variables(buffer)) for buffer in text_buffers if is_env_file(buffer.path)}
    variables = list(chain.from_iterable(env_files.values()))
    for variable in variables:
        if is_secret_name(variable.name):
            register_probable_secret(variable.value)
    target = MigrationTarget(endpoint, _select_url_variable(variables, endpoint))

    source_files = _rewrite_source_files([buffer for buffer in text_buffers if buffer not in env_files], target)

    analyzer = UrlAnalyzer(SymbolIndex(tree, source_files, target), env_files)
    dependency_groups: list[FileDependencies] = []
    for file in source_files:
        dependency_groups += check_api_key_flows(analyzer, file)
    dependency_groups += check_routes(analyzer, source_files)
    _propagate_skips(dependency_groups)

    # The URL, the header and the key may each be in a different file, with no link that the analyses can follow.
    blocking_path = _find_blocking_file(tree, env_files, endpoint)
    if blocking_path:
        _skip_edited_files(_find_dependent_files(source_files, env_files, dependency_groups), blocking_path)
        _propagate_skips(dependency_groups)

    _rewrite_env_files(tree, env_files, source_files, target)
    if blocking_path:
        _skip_edited_files([buffer for buffer in env_files if contains_helicone_url(buffer.source)], blocking_path)
    return tree, target


def _check_encoding(buffer: EditBuffer) -> bool:
    """Return whether `buffer` is valid UTF-8. If not, and it mentions Helicone, skip it with a diagnostic."""
    try:
        buffer.source.decode()
    except UnicodeDecodeError as error:
        if mentions_helicone(buffer.source):
            buffer.skip(error.start, "it is not UTF-8 text. Save it as UTF-8, and run this again")
        return False
    return True


def _select_url_variable(variables: list[EnvVariable], endpoint: str) -> str:
    """Return the name of the variable that replaces `HELICONE_BASE_URL`.

    Code uses the value verbatim, including its path, so `TRACELANE_GATEWAY_URL` is unusable if it has another value.
    """
    required_urls = {
        translate_url(variable.value, endpoint) for variable in variables if variable.name == HELICONE_URL_VARIABLE
    }
    existing_urls = {variable.value for variable in variables if variable.name == GATEWAY_URL_VARIABLE}
    if GATEWAY_URL_VARIABLE in os.environ:
        existing_urls.add(os.environ[GATEWAY_URL_VARIABLE])
    return GATEWAY_URL_VARIABLE if existing_urls <= required_urls else _FALLBACK_URL_VARIABLE


def _rewrite_source_files(buffers: list[EditBuffer], target: MigrationTarget) -> list[SourceFile]:
    """Rewrite the buffers in a supported language, and report mentions in the others. Return the parsed files."""
    source_files = []
    for buffer in buffers:
        language = LANGUAGES_BY_SUFFIX.get(buffer.path.suffix)
        if not language:
            _report_mentions(buffer)
        elif file := rewrite_source_file(buffer, language, target):
            source_files.append(file)
    return source_files


def _report_mentions(buffer: EditBuffer) -> None:
    offset = 0
    for line in buffer.source.splitlines(keepends=True):
        if mentions_helicone(line) and not line.lstrip().startswith((b"#", b"//")):
            buffer.add_note(offset, "this references Helicone, in a file type that is not rewritten")
        offset += len(line)


def _propagate_skips(dependency_groups: list[FileDependencies]) -> None:
    """Skip every file that shares a group with a skipped file, and repeat until a fixed point."""
    while partially_skipped_groups := [group for group in dependency_groups if _is_partially_skipped(group)]:
        for group in partially_skipped_groups:
            blocking_path = next(buffer.path for buffer in group if buffer.is_skipped)
            for buffer, offset in group.items():
                if not buffer.is_skipped:
                    _skip_dependent_file(buffer, offset, blocking_path)


def _is_partially_skipped(group: FileDependencies) -> bool:
    return len({buffer.is_skipped for buffer in group}) > 1


def _skip_edited_files(buffers: list[EditBuffer], blocking_path: Path) -> None:
    for buffer in buffers:
        if buffer.has_edits:
            _skip_dependent_file(buffer, buffer.first_edit_offset, blocking_path)


def _skip_dependent_file(buffer: EditBuffer, offset: int, blocking_path: Path) -> None:
    buffer.skip(offset, f"it may depend on {blocking_path}, which still uses Helicone. Migrate that file first")


def _find_blocking_file(tree: SourceTree, env_files: EnvFiles, endpoint: str) -> Path | None:
    """Return a file that continues to use Helicone, and that may share a URL or an API key with other files."""
    for buffer, variables in env_files.items():
        for variable in variables:
            is_url = is_helicone_url(variable.value) or variable.name == HELICONE_URL_VARIABLE
            if is_url and variable.value and not translate_url(variable.value, endpoint):
                return buffer.path
    for buffer in tree.buffers:
        if buffer.is_skipped and _uses_external_configuration(buffer.source):
            return buffer.path
    return None


def _find_dependent_files(
    source_files: list[SourceFile], env_files: EnvFiles, dependency_groups: list[FileDependencies]
) -> list[EditBuffer]:
    """Return the source files that may get a URL or an API key from another file."""
    env_dependents: set[EditBuffer] = set()
    for group in dependency_groups:
        if any(buffer in env_files for buffer in group):
            env_dependents.update(group)
    buffers = [file.buffer for file in source_files]
    return [buffer for buffer in buffers if buffer in env_dependents or not _is_self_contained(buffer.source)]


def _uses_external_configuration(source: bytes) -> bool:
    """Return whether `source` calls Helicone with a URL or an API key from another file."""
    calls_helicone = contains_helicone_url(source) or bool(_AUTH_HEADER_PATTERN.search(source))
    has_url_and_key = _URL_LITERAL_PATTERN.search(source) and _HELICONE_KEY_PATTERN.search(source)
    return calls_helicone and not has_url_and_key


def _is_self_contained(source: bytes) -> bool:
    """Return whether `source` uses a wrapper class, or has both Helicone's URL and its API key."""
    if _WRAPPER_CLASS_PATTERN.search(source):
        return True
    return contains_helicone_url(source) and bool(_HELICONE_KEY_PATTERN.search(source))


def _rewrite_env_files(
    tree: SourceTree, env_files: EnvFiles, source_files: list[SourceFile], target: MigrationTarget
) -> None:
    migrated_locals = {file.buffer: file.find_migrated_locals() for file in source_files}
    find_reader = cache(partial(_find_variable_reader, tree, migrated_locals))
    # An empty API key added to .env.local would override the one in .env.
    directories_with_api_key = {
        buffer.path.parent
        for buffer, variables in env_files.items()
        if any(variable.name == API_KEY_VARIABLE and variable.value for variable in variables)
    }
    for buffer in env_files:
        rewrite_env_file(buffer, target, find_reader, has_api_key=buffer.path.parent in directories_with_api_key)


def _find_variable_reader(tree: SourceTree, migrated_locals: dict[EditBuffer, set[str]], name: str) -> Path | None:
    """Return a file that may still read the variable `name`. This over-approximates: retaining one breaks nothing."""
    for buffer in tree.buffers:
        if _may_read_variable(buffer, name, migrated_locals.get(buffer, set())):
            return buffer.path
    if tree.unread_files and name == HELICONE_KEY_VARIABLE:
        unread_path, _ = tree.unread_files[0]
        return unread_path
    return None


def _may_read_variable(buffer: EditBuffer, name: str, migrated_locals: set[str]) -> bool:
    content = buffer.render().lower()
    lowercase_name = name.lower().encode()
    is_api_key = name == HELICONE_KEY_VARIABLE
    if is_env_file(buffer.path):
        return b"$" + lowercase_name in content.replace(b"${", b"$")
    if buffer.is_skipped:
        return is_api_key or lowercase_name in content
    if lowercase_name in content and name.lower() not in migrated_locals:
        return True
    return is_api_key and bool(_IMPLICIT_KEY_READ_PATTERN.search(content))
