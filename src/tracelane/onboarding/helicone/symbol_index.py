"""Resolves names across source files. A file without a mention of Helicone is parsed only when a lookup needs it."""

import re
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from tracelane.onboarding.helicone.discovery import SourceTree
from tracelane.onboarding.helicone.edit_buffer import EditBuffer
from tracelane.onboarding.helicone.languages import LANGUAGES_BY_SUFFIX
from tracelane.onboarding.helicone.source_file import MigrationTarget, SourceFile
from tracelane.onboarding.helicone.syntax import ImportStatement, SourceParseError, SourceSpan

SELF_NAMES = ("self", "this", "cls")
_EMPTY_INITIALIZERS = ("None", "null", "undefined", "{}")
_JAVASCRIPT_SUFFIX_PATTERN = re.compile(r"\.[cm]?[jt]sx?$")
_MEMBER_ACCESS_PATTERN = re.compile(r"(?P<receiver>(self\.|this\.)?[\w$]+)(?P<member>.*)", re.DOTALL)


class CodeLocation(NamedTuple):
    file: SourceFile
    span: SourceSpan

    @property
    def code(self) -> str:
        return self.file.buffer.get_text(self.span)

    @property
    def path_and_line(self) -> str:
        buffer = self.file.buffer
        return f"{buffer.path}:{buffer.get_line_number(self.span.start, is_applied=False)}"


class SymbolIndex:
    def __init__(self, tree: SourceTree, files: list[SourceFile], target: MigrationTarget) -> None:
        self.tree = tree
        self.target = target
        self.sources = tree.other_sources | {file.buffer.path: file.buffer.source for file in files}
        self._files_by_path: dict[Path, SourceFile | None] = {file.buffer.path: file for file in files}
        self._paths_by_substring: dict[str, list[Path]] = {}

    def load_files(self, paths: Iterable[Path]) -> Iterator[SourceFile]:
        """Yield the parsed file for each of `paths`, omitting those that do not parse."""
        for path in paths:
            if path not in self._files_by_path:
                self._files_by_path[path] = self._parse_file(path)
            if file := self._files_by_path[path]:
                yield file

    def find_imported_files(self, file: SourceFile, substring: str, name: str | None = None) -> Iterator[SourceFile]:
        """Yield the files that `file` imports and that contain `substring`.

        With `name`, consider only the import statements that mention it.
        """
        module_names: set[str] = set()
        for statement in file.syntax.imports:
            statement_modules = _get_imported_module_names(statement)
            if name is None or name in statement.names or name in statement_modules:
                module_names |= statement_modules
        if not module_names:
            return
        for path in self._find_paths_containing(substring):
            if path != file.buffer.path and module_names & _get_module_names(path):
                yield from self.load_files([path])

    def find_references(self, definition: CodeLocation, search_paths: Container[Path]) -> Iterator[CodeLocation]:
        """Yield the reads of the name assigned at `definition`.

        A local variable is searched in its function. Any other name is searched in its file, and in the files of
        `search_paths` that import that file.
        """
        file = definition.file
        name = get_last_identifier(definition.code)
        is_simple_name = name == definition.code
        if is_simple_name and not _is_late_initialized_global(file, name):
            scope = file.find_scope(definition.span)
        else:
            scope = file.module_scope
        yield from (read for read in _find_reads(file, name) if read.span in scope)
        if scope == file.module_scope:
            yield from self._find_reads_in_importers(file, name, search_paths)

    def _find_reads_in_importers(
        self, file: SourceFile, name: str, search_paths: Container[Path]
    ) -> Iterator[CodeLocation]:
        module_names = _get_module_names(file.buffer.path)
        candidate_paths = (
            path
            for path in self._find_paths_containing(name)
            if path in search_paths and path != file.buffer.path and self._mentions_any(path, module_names)
        )
        for importer in self.load_files(candidate_paths):
            for statement in importer.syntax.imports:
                if module_names & _get_imported_module_names(statement):
                    aliases = [alias for alias, imported_name in statement.names.items() if imported_name == name]
                    for local_name in aliases or [name]:
                        yield from _find_reads(importer, local_name)

    def _mentions_any(self, path: Path, names: set[str]) -> bool:
        return any(name.encode() in self.sources[path] for name in names)

    def _find_paths_containing(self, substring: str) -> list[Path]:
        if substring not in self._paths_by_substring:
            encoded_substring = substring.encode()
            paths = [path for path, source in self.sources.items() if encoded_substring in source]
            self._paths_by_substring[substring] = paths
        return self._paths_by_substring[substring]

    def _parse_file(self, path: Path) -> SourceFile | None:
        try:
            return SourceFile(EditBuffer(path, self.sources[path]), LANGUAGES_BY_SUFFIX[path.suffix], self.target)
        except SourceParseError, UnicodeDecodeError:
            return None


def get_last_identifier(code: str) -> str:
    return re.split(r"\W", code)[-1]


def split_member_access(expression: CodeLocation) -> tuple[CodeLocation, str]:
    """Return the receiver and the member name: `self.options` and "url" for `self.options.url` or `...["url"]`."""
    match = _MEMBER_ACCESS_PATTERN.fullmatch(expression.code)
    if not match:
        return expression, ""
    start = expression.span.start
    receiver = SourceSpan(start, start + len(match["receiver"].encode()))
    return CodeLocation(expression.file, receiver), match["member"].strip("?.[]\"'")


def _get_module_names(path: Path) -> set[str]:
    """Return the names by which `path` may be imported, including its package's, which may re-export it."""
    return {path.stem, path.parent.name} - {""}


def _get_imported_module_names(statement: ImportStatement) -> set[str]:
    """Return the names in `statement` that may be modules: in `from app import config`, both may be."""
    module_path = _JAVASCRIPT_SUFFIX_PATTERN.sub("", statement.module)
    return {re.split("[./]", module_path)[-1], *statement.names.values()}


def _is_late_initialized_global(file: SourceFile, name: str) -> bool:
    """Return whether the module declares `name` with an empty value, for a function to assign later."""
    for target, value in file.syntax.assignments:
        if file.buffer.get_text(target) != name or file.find_scope(target) != file.module_scope:
            continue
        if not value or file.buffer.get_text(value) in _EMPTY_INITIALIZERS:
            return True
    return False


def _find_reads(file: SourceFile, name: str) -> Iterator[CodeLocation]:
    """Yield the reads of `name`, alone or as an attribute of `self`, of an imported name or of a class.

    `response.headers` is no read of the variable `headers`, but `self.headers` and `config.headers` may be.
    """
    if not name:
        return
    receivers = set(SELF_NAMES)
    for statement in file.syntax.imports:
        receivers.update(statement.names, _get_imported_module_names(statement))
    pattern = rb"(?<![\w$])(?:(?P<receiver>[\w$]+)\??\.)?(?P<name>%b)(?![\w$])" % name.encode()
    for match in re.finditer(pattern, file.masked_source):
        receiver = match["receiver"]
        if not receiver or receiver.decode() in receivers or receiver[:1].isupper():
            yield CodeLocation(file, SourceSpan(*match.span("name")))
