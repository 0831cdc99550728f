"""A parsed source file with its edit buffer, and name resolution within that file."""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tracelane.onboarding.helicone.edit_buffer import EditBuffer
from tracelane.onboarding.helicone.languages import SourceLanguage
from tracelane.onboarding.helicone.syntax import KeyValueGroup, SourceSpan
from tracelane.onboarding.text_files import API_KEY_VARIABLE
from tracelens.support.redaction import register_secret

HELICONE_KEY_VARIABLE = "HELICONE_API_KEY"
HELICONE_URL_VARIABLE = "HELICONE_BASE_URL"
_ENV_VARIABLE_NAME_PATTERN = re.compile(r"[A-Z]+(_[A-Z]+)+")


@dataclass(frozen=True)
class MigrationTarget:
    """The gateway's URL, and the environment variable that replaces `HELICONE_BASE_URL`."""

    endpoint: str
    url_variable: str

    @property
    def variable_renames(self) -> dict[str, str]:
        return {HELICONE_KEY_VARIABLE: API_KEY_VARIABLE, HELICONE_URL_VARIABLE: self.url_variable}


class NameBinding(NamedTuple):
    """An assignment or a named function: a value inside `span` may be accessible through `name`."""

    span: SourceSpan
    name: SourceSpan


class SourceFile:
    def __init__(self, buffer: EditBuffer, language: SourceLanguage, target: MigrationTarget) -> None:
        """Parse `buffer`, or raise `SourceParseError`."""
        self.buffer = buffer
        self.language = language
        self.target = target
        self.syntax = language.build_index(buffer.source)
        self.module_scope = SourceSpan(0, len(buffer.source))
        self.values_by_name = self._collect_assigned_values()
        self.groups_by_callee: dict[SourceSpan | None, list[KeyValueGroup]] = defaultdict(list)
        for group in self.syntax.groups:
            self.groups_by_callee[group.callee].append(group)
        self.sends_api_key = False
        self.wrapper_calls: list[SourceSpan] = []
        """Calls of Helicone's client classes, which the rewrite gives the gateway's URL."""
        self._api_key_reads = [
            access.span
            for access in self.syntax.env_accesses
            if buffer.get_text(access.name) in (HELICONE_KEY_VARIABLE, API_KEY_VARIABLE)
        ]
        self._is_api_key_import_handled = False

    @cached_property
    def bindings(self) -> list[NameBinding]:
        bindings = []
        for target, value in self.syntax.assignments:
            if value:
                # The value precedes the target in `with value as target`.
                span = SourceSpan(min(target.start, value.start), max(target.end, value.end))
                bindings.append(NameBinding(span, target))
        bindings += [NameBinding(function.span, function.name) for function in self.syntax.functions if function.name]
        return bindings

    @cached_property
    def masked_source(self) -> bytes:
        """The source with spaces over every span in which a name is not a read of a variable."""
        syntax = self.syntax
        masked_spans = [
            *syntax.comments,
            *(literal.span for literal in syntax.string_literals),
            *(statement.span for statement in syntax.imports),
            *(function.name for function in syntax.functions if function.name),
            *(assignment.target for assignment in syntax.assignments),
            *(pair.key for pair in syntax.iter_pairs() if not pair.is_shorthand),
        ]
        source = bytearray(self.buffer.source)
        for span in masked_spans:
            source[span.start : span.end] = b" " * span.size
        return bytes(source)

    def find_scope(self, span: SourceSpan) -> SourceSpan:
        """Return the innermost function that contains `span`, or `module_scope`."""
        functions = self.syntax.functions
        scopes = (function.span for function in functions if span in function.span and span != function.name)
        return min(scopes, key=lambda scope: scope.size, default=self.module_scope)

    def resolve_string(self, expression: SourceSpan) -> str | None:
        """Return the constant string that `expression` evaluates to, or None if it is not one."""
        value = self._resolve_name(expression)
        unquoted_code = self.buffer.get_text(value).lstrip("fr").strip("\"'`")
        for literal in self.syntax.string_literals:
            if literal.span in value and self.buffer.get_text(literal.span) == unquoted_code:
                return unquoted_code
        return None

    def find_api_key_expression(self, expression: SourceSpan) -> str | None:
        """Return the code within `expression` that evaluates to the gateway's API key after the migration."""
        for read in self._api_key_reads:
            if read in expression:
                return self.buffer.get_text(read).replace(HELICONE_KEY_VARIABLE, API_KEY_VARIABLE)
        variables = [name for name in self.syntax.identifiers if name in expression and not self.is_attribute(name)]
        for candidate in (expression, *variables):
            if self._resolve_name(candidate) in self._api_key_reads:
                return self.buffer.get_text(candidate)
        return None

    def find_migrated_locals(self) -> set[str]:
        """Return, in lower case, the local names that are only assigned from renamed environment variables."""
        renamed_reads = [access.span for access in self.syntax.env_accesses if self.buffer.is_edited(access.name)]
        return {
            name.lower()
            for name, values in self.values_by_name.items()
            if all(value in renamed_reads for value in values)
        }

    def is_attribute(self, name: SourceSpan) -> bool:
        return self.buffer.source[name.start - 1] == ord(".")

    def generate_api_key_read(self, offset: int) -> str:
        """Return code that reads the gateway's API key at `offset`, and add the import that it needs."""
        self.sends_api_key = True
        module = self.language.api_key_module
        if module and not self._is_api_key_import_handled:
            self._is_api_key_import_handled = True
            if module in self.values_by_name:
                self.buffer.skip(offset, f"it shadows the module `{module}`, which is needed to read the API key")
            elif not self._has_top_level_import(module):
                self.buffer.insert(self.syntax.import_offset, f"import {module}{self.buffer.newline}")
        return self.language.api_key_expression

    def register_secrets(self, expression: SourceSpan) -> None:
        """Register the strings in `expression` for redaction: where an API key is expected, any may be one."""
        for literal in self.syntax.string_literals:
            if literal.span in expression:
                text = self.buffer.get_text(literal.span)
                if not _ENV_VARIABLE_NAME_PATTERN.fullmatch(text):
                    register_secret(text.removeprefix("Bearer "))

    def _collect_assigned_values(self) -> dict[str, list[SourceSpan | None]]:
        """Map each assignment target to its values, with `a or b` reduced to `a`."""
        values_by_name: dict[str, list[SourceSpan | None]] = defaultdict(list)
        for target, value in self.syntax.assignments:
            while value in self.syntax.or_operands:
                value, _ = self.syntax.or_operands[value]
            values_by_name[self.buffer.get_text(target)].append(value)
        return values_by_name

    def _resolve_name(self, expression: SourceSpan) -> SourceSpan:
        """Return the value of `expression` if it is a name with exactly one assignment, otherwise `expression`."""
        values = self.values_by_name.get(self.buffer.get_text(expression), [])
        return values[0] if len(values) == 1 and values[0] else expression

    def _has_top_level_import(self, module: str) -> bool:
        """Return whether an unindented `import module` precedes the file's first call or dictionary."""
        first_use_offset = min((group.span.start for group in self.syntax.groups), default=0)
        for statement in self.syntax.imports:
            offset = statement.span.start
            binds_module = statement.module.partition(".")[0] == module and not statement.names
            starts_line = offset == 0 or self.buffer.source[offset - 1] in b"\r\n"
            if binds_module and starts_line and offset < first_use_offset:
                return True
        return False
