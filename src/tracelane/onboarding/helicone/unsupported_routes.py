"""Finds calls to API routes that Helicone proxies and the gateway does not serve, such as audio and images."""

import re
from collections.abc import Iterator
from pathlib import Path

from tracelane.onboarding.helicone.clients import BASE_URL_OPTIONS, is_client_constructor
from tracelane.onboarding.helicone.source_file import SourceFile
from tracelane.onboarding.helicone.symbol_index import CodeLocation, get_last_identifier
from tracelane.onboarding.helicone.syntax import SourceSpan
from tracelane.onboarding.helicone.url_analysis import FileDependencies, UrlAnalyzer, find_base_url_assignments

_RESOURCE_PATTERN = re.compile(
    rb"\.(audio|images|videos|moderations|files|uploads|batches|fine_?[tT]uning|vector_?[sS]tores|realtime|evals"
    rb"|containers|assistants|threads|completions|messages\.batches)\b"
)
# These two match directly after an expression that evaluates to a client, or to a function that returns one.
_RESOURCE_ACCESS_PATTERN = re.compile(
    rb"(\([^()]*\))?([\s?!]*\.(with_\w+|withOptions|beta)(\([^()]*\))?)*[\s?!]*(?P<route>%b)"
    % _RESOURCE_PATTERN.pattern
)
_MEMBER_ACCESS_PATTERN = re.compile(rb"(\([^()]*\))?[\s?!]*\.\w")
# Only a model client has these methods, whereas any object may have `.files` or `.images`.
_UNAMBIGUOUS_CALL_PATTERN = re.compile(
    rb"\.(audio\.(transcriptions|translations|speech)\.|images\.generate\(|moderations\.create\(|messages\.batches\.)"
)
_URL_PATH_PATTERN = re.compile(
    rb"(?<=[\"'`}])/?(v1/)?(audio/\w+|images/\w+|videos|moderations|files|uploads|batches|fine_tuning|vector_stores"
    rb"|realtime|assistants|threads|completions|messages/batches)(?=[\"'`/?])"
)
_MAX_RECEIVER_SIZE_BYTES = 100
_FIX_HINT = "Send that request directly to the provider, and run this again"


def check_routes(analyzer: UrlAnalyzer, rewritten_files: list[SourceFile]) -> list[FileDependencies]:
    """Skip each file whose URL is used for an unsupported route. Return the file dependencies of those URLs."""
    symbols = analyzer.symbols
    caller_paths = {path for path, source in symbols.sources.items() if _RESOURCE_PATTERN.search(source)}
    unambiguous_paths = [
        path for path in sorted(caller_paths) if _UNAMBIGUOUS_CALL_PATTERN.search(symbols.sources[path])
    ]
    unambiguous_callers = list(symbols.load_files(unambiguous_paths))

    dependency_groups: list[FileDependencies] = []
    for file in dict.fromkeys([*rewritten_files, *unambiguous_callers]):
        if caller_paths:
            dependency_groups += _check_client_calls(analyzer, file, caller_paths)
        dependency_groups += _check_url_paths(analyzer, file)

    if any(file.buffer.has_edits for file in rewritten_files):
        for file in unambiguous_callers:
            _report_unresolved_clients(file)
    for file in unambiguous_callers:
        if file not in rewritten_files and file.buffer.diagnostics:
            symbols.tree.buffers.append(file.buffer)
    symbols.tree.sort_buffers()
    return dependency_groups


def _check_client_calls(analyzer: UrlAnalyzer, file: SourceFile, caller_paths: set[Path]) -> Iterator[FileDependencies]:
    """Follow each migrated client of `file` through its aliases, to any access of an unsupported resource."""
    for dependencies, worklist in _find_migrated_clients(analyzer, file, caller_paths):
        for client in worklist:  # The loop appends to the list.
            if match := _RESOURCE_ACCESS_PATTERN.match(client.file.buffer.source, client.span.end):
                _skip_files(dependencies, route=CodeLocation(client.file, SourceSpan(*match.span("route"))))
                yield dependencies
            else:
                worklist += [alias for alias in _find_aliases(analyzer, client, caller_paths) if alias not in worklist]


def _find_migrated_clients(
    analyzer: UrlAnalyzer, file: SourceFile, caller_paths: set[Path]
) -> Iterator[tuple[FileDependencies, list[CodeLocation]]]:
    """Yield the dependencies and locations of each client or options object whose URL may become the gateway's."""
    for call in file.syntax.calls:
        dependencies: FileDependencies = {file.buffer: call.span.start} if call.span in file.wrapper_calls else {}
        analyzer.is_gateway_client(file, call, dependencies)
        if dependencies:
            yield dependencies, [CodeLocation(file, call.span)]
    for options in file.groups_by_callee[None]:
        if url_option := options.find_pair(*BASE_URL_OPTIONS):
            dependencies = _find_url_dependencies(analyzer, CodeLocation(file, url_option.value))
            if dependencies:
                yield dependencies, [CodeLocation(file, options.span)]
    for receiver, url in find_base_url_assignments(file):
        if dependencies := _find_url_dependencies(analyzer, url):
            yield dependencies, list(analyzer.symbols.find_references(receiver, caller_paths))


def _find_url_dependencies(analyzer: UrlAnalyzer, url: CodeLocation) -> FileDependencies:
    """Return the files that define `url`. The result is empty unless the migration changes it on some branch."""
    dependencies: FileDependencies = {}
    analyzer.is_gateway_url(url, dependencies)
    return dependencies


def _find_aliases(analyzer: UrlAnalyzer, client: CodeLocation, caller_paths: set[Path]) -> Iterator[CodeLocation]:
    """Yield the references to the name that `client` is bound to."""
    if name := _find_bound_name(client):
        for reference in analyzer.symbols.find_references(CodeLocation(client.file, name), caller_paths):
            if _may_be_client(reference) and not _is_shadowed(reference, name):
                yield reference


def _may_be_client(expression: CodeLocation) -> bool:
    """Return False if `expression` is followed by a member access whose result, such as a response, is no client."""
    source = expression.file.buffer.source
    end = expression.span.end
    return bool(_RESOURCE_ACCESS_PATTERN.match(source, end)) or not _MEMBER_ACCESS_PATTERN.match(source, end)


def _find_bound_name(client: CodeLocation) -> SourceSpan | None:
    """Return the variable that `client` is assigned to, or the name of the function that may return it."""
    file, span = client
    bindings = [binding for binding in file.bindings if span in binding.span]
    if not bindings or not _may_be_client(client):
        return None
    innermost_binding = min(bindings, key=lambda binding: binding.span.size)
    for call in file.syntax.calls:
        receives_client = call.span in innermost_binding.span and any(span in argument for argument in call.arguments)
        if receives_client and not is_client_constructor(file.buffer.get_text(call.callee)):
            return None
    return innermost_binding.name


def _is_shadowed(reference: CodeLocation, definition: SourceSpan) -> bool:
    """Return whether the function that contains `reference` assigns the same name, other than at `definition`."""
    file = reference.file
    scope = file.find_scope(reference.span)
    if scope == file.module_scope or file.is_attribute(reference.span):
        return False
    local_targets = [
        target
        for target, value in file.syntax.assignments
        if value and target in scope and file.buffer.get_text(target) == reference.code
    ]
    return bool(local_targets) and definition not in local_targets


def _check_url_paths(analyzer: UrlAnalyzer, file: SourceFile) -> Iterator[FileDependencies]:
    """Find unsupported paths that are appended to a migrated URL, as in `f"{BASE_URL}/images/generations"`."""
    for match in _URL_PATH_PATTERN.finditer(file.buffer.source):
        route = CodeLocation(file, SourceSpan(*match.span()))
        enclosing_expressions = [expression for expression in file.syntax.prefixes if route.span in expression]
        for expression in enclosing_expressions:
            if dependencies := _find_url_dependencies(analyzer, CodeLocation(file, expression)):
                _skip_files(dependencies, route)
                yield dependencies


def _skip_files(dependencies: FileDependencies, route: CodeLocation) -> None:
    """Skip the files that define the URL. `plan_migration` propagates that to the file that has the API key."""
    name = route.code.lstrip(".")
    for buffer, offset in dependencies.items():
        if buffer is route.file.buffer:
            buffer.skip(route.span.start, f"the gateway does not serve `{name}`. {_FIX_HINT}")
        else:
            buffer.skip(
                offset, f"{route.path_and_line} uses this for `{name}`, which the gateway does not serve. {_FIX_HINT}"
            )


def _report_unresolved_clients(file: SourceFile) -> None:
    """Report each unsupported call on a client that `file` does not create, such as a parameter."""
    source = file.buffer.source
    call_spans = {call.span for call in file.syntax.calls}
    for match in _UNAMBIGUOUS_CALL_PATTERN.finditer(source):
        offset = match.start()
        preceding_code = source[max(offset - _MAX_RECEIVER_SIZE_BYTES, 0) : offset].decode(errors="replace")
        receiver_name = get_last_identifier(preceding_code)
        assigned_values: set[SourceSpan | None] = set()
        for target, values in file.values_by_name.items():
            if get_last_identifier(target) == receiver_name:
                assigned_values.update(values)
        if not assigned_values or not assigned_values <= call_spans:
            file.buffer.add_note(
                offset, "the gateway does not serve this call, so check that its client is not migrated"
            )
