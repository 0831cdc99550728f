"""Constant propagation for URLs: whether an expression or a client must target the gateway after the migration."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from tracelane.onboarding.helicone.clients import BASE_URL_OPTIONS, CLIENT_CONSTRUCTOR_PATTERN
from tracelane.onboarding.helicone.edit_buffer import EditBuffer
from tracelane.onboarding.helicone.env_rewrite import EnvFiles
from tracelane.onboarding.helicone.languages import LANGUAGES_BY_SUFFIX
from tracelane.onboarding.helicone.source_file import HELICONE_URL_VARIABLE, SourceFile
from tracelane.onboarding.helicone.symbol_index import (
    SELF_NAMES,
    CodeLocation,
    SymbolIndex,
    get_last_identifier,
    split_member_access,
)
from tracelane.onboarding.helicone.syntax import CallExpression, EnvAccess, normalize_name
from tracelane.onboarding.helicone.urls import contains_helicone_url, is_helicone_url

type FileDependencies = dict[EditBuffer, int]
"""Files that must be migrated together or not at all, each with the offset of the code that links it to the others."""

_DOTTED_NAME_PATTERN = re.compile(r"[\w$]+(\??\.[\w$]+)*")
# A client without a base URL option reads these.
_BASE_URL_VARIABLES_BY_PROVIDER = {
    "OpenAI": ("OPENAI_BASE_URL", "OPENAI_API_BASE"),
    "Anthropic": ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_URL"),
}


class _UrlCandidate(NamedTuple):
    """An expression with which a URL may start."""

    location: CodeLocation
    has_fallback: bool
    """Whether it is in the left operand of an `or`, and so may be unset."""


class UrlAnalyzer:
    """Every query adds the files on which its result depends to `dependencies`, whatever that result is."""

    def __init__(self, symbols: SymbolIndex, env_files: EnvFiles) -> None:
        self.symbols = symbols
        self._env_files = env_files
        self._unrewritable_sources = [
            buffer.source
            for buffer in symbols.tree.buffers
            if buffer not in env_files
            and buffer.path.suffix not in LANGUAGES_BY_SUFFIX
            and contains_helicone_url(buffer.source)
        ]
        """Files with a Helicone URL that are neither code nor env files, such as docker-compose.yml."""

    def is_gateway_client(self, file: SourceFile, call: CallExpression, dependencies: FileDependencies) -> bool | None:
        """Return whether the client that `call` creates must target the gateway, or None if it creates no client."""
        if call.span in file.wrapper_calls:
            return True
        option_groups = file.groups_by_callee.get(call.callee, [])
        for options in option_groups:
            if url_option := options.find_pair(*BASE_URL_OPTIONS):
                return self.is_gateway_url(CodeLocation(file, url_option.value), dependencies)
        constructor = CLIENT_CONSTRUCTOR_PATTERN.fullmatch(file.buffer.get_text(call.callee))
        if not constructor:
            return None
        variable_names = _BASE_URL_VARIABLES_BY_PROVIDER[constructor["provider"]]
        results = [self._is_gateway_variable(name, dependencies) for name in variable_names]
        has_complete_options = bool(option_groups) and all(options.is_complete for options in option_groups)
        if call.arguments and not has_complete_options:
            return False
        return True in results and False not in results

    def is_gateway_url(self, expression: CodeLocation, dependencies: FileDependencies) -> bool:
        """Return whether every possible value of `expression` starts with the gateway's URL."""
        results = []
        worklist = [_UrlCandidate(expression, has_fallback=False)]
        for candidate in worklist:  # The loop appends to the list.
            result, successors = self._evaluate_candidate(candidate, dependencies)
            if result is not None:
                results.append(result)
            worklist += [successor for successor in successors if successor not in worklist]
        return bool(results) and all(results)

    def _evaluate_candidate(
        self, candidate: _UrlCandidate, dependencies: FileDependencies
    ) -> tuple[bool | None, list[_UrlCandidate]]:
        """Return the result for `candidate` (None if it only forwards other values), and the candidates it leads to."""
        location, has_fallback = candidate
        file, span = location
        for access in file.syntax.env_accesses:
            if span in (access.expression, access.name):
                defaults = [_UrlCandidate(CodeLocation(file, access.default), has_fallback)] if access.default else []
                return self._is_gateway_env_access(file, access, dependencies, has_fallback), defaults
        if any(literal.span == span for literal in file.syntax.string_literals):
            return self._is_gateway_literal(location.code, file.buffer, span.start, dependencies), []
        if operands := file.syntax.or_operands.get(span):
            left_operand, right_operand = operands
            return None, [
                _UrlCandidate(CodeLocation(file, left_operand), has_fallback=True),
                _UrlCandidate(CodeLocation(file, right_operand), has_fallback),
            ]
        prefixes = [CodeLocation(file, prefix) for prefix in file.syntax.prefixes.get(span, ())]
        values = prefixes or self._resolve_values(location)
        if not values:
            return False, []
        return None, [_UrlCandidate(value, has_fallback) for value in values]

    def _is_gateway_literal(self, url: str, buffer: EditBuffer, offset: int, dependencies: FileDependencies) -> bool:
        if is_helicone_url(url):
            dependencies.setdefault(buffer, offset)
            return True
        return f"{url}/".startswith(f"{self.symbols.target.endpoint}/")

    def _is_gateway_env_access(
        self, file: SourceFile, access: EnvAccess, dependencies: FileDependencies, has_fallback: bool
    ) -> bool:
        name = file.buffer.get_text(access.name)
        result = self._is_gateway_variable(name, dependencies)
        if name == HELICONE_URL_VARIABLE:
            dependencies.setdefault(file.buffer, access.name.start)
        if result is None and name in (HELICONE_URL_VARIABLE, self.symbols.target.url_variable):
            # With the variable unset, a client would use the provider's URL. Python's os.environ[...] raises instead.
            is_required = "environ[" in file.buffer.get_text(access.span)
            return has_fallback or is_required or bool(access.default)
        return bool(result)

    def _is_gateway_variable(self, name: str, dependencies: FileDependencies) -> bool | None:
        """Return whether every file that sets the variable `name` targets the gateway, or None if no file sets it."""
        results = []
        for buffer, variables in self._env_files.items():
            for variable in variables:
                if variable.name == name and variable.value:
                    results.append(self._is_gateway_literal(variable.value, buffer, variable.span.start, dependencies))
        if any(name.encode() in source for source in self._unrewritable_sources):
            return False
        return all(results) if results else None

    def _resolve_values(self, reference: CodeLocation) -> list[CodeLocation]:
        """Return all values that the dotted name at `reference` may have, or an empty list if any is unknown."""
        file = reference.file
        code = reference.code
        if not _DOTTED_NAME_PATTERN.fullmatch(code):
            return []
        name = get_last_identifier(code)
        root_name = re.split(r"\??\.", code)[0]
        is_attribute = name != code
        values = [
            value
            for target, value in file.syntax.assignments
            if file.buffer.get_text(target) == code and (is_attribute or reference.span in file.find_scope(target))
        ]
        if None in values:
            return []
        if values:
            return [CodeLocation(file, value) for value in values if value]
        if root_name in SELF_NAMES or (is_attribute and _is_assigned_mapping_literal(file, root_name)):
            return list(_find_definitions(file, name))
        return self._resolve_imported_values(file, code, root_name)

    def _resolve_imported_values(self, file: SourceFile, code: str, root_name: str) -> list[CodeLocation]:
        imported_names = (statement.names[code] for statement in file.syntax.imports if code in statement.names)
        name = next(imported_names, get_last_identifier(code))
        values: list[CodeLocation] = []
        for imported_file in self.symbols.find_imported_files(file, name, root_name):
            values += _find_definitions(imported_file, name)
        return values


def find_base_url_assignments(file: SourceFile) -> Iterator[tuple[CodeLocation, CodeLocation]]:
    """Yield the receiver and the value of each `receiver.base_url = value` or `receiver["base_url"] = value`."""
    for target, value in file.syntax.assignments:
        receiver, member = split_member_access(CodeLocation(file, target))
        if value and normalize_name(member) in BASE_URL_OPTIONS:
            yield receiver, CodeLocation(file, value)


def _is_assigned_mapping_literal(file: SourceFile, name: str) -> bool:
    values = file.values_by_name.get(name, ())
    return any(group.span in values for group in file.syntax.groups if not group.callee)


def _find_definitions(file: SourceFile, name: str) -> Iterator[CodeLocation]:
    """Yield the values of the constants, class fields and object properties called `name` outside any function."""
    properties = []
    for group in file.syntax.groups:
        if not group.callee:
            properties += [(pair.key, pair.value) for pair in group.pairs]
    for target, value in (*file.syntax.assignments, *properties):
        if value and file.buffer.get_text(target) == name and file.find_scope(target) == file.module_scope:
            yield CodeLocation(file, value)
