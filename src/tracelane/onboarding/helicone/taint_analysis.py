"""Taint analysis of the gateway's API key.

The sources are auth headers and reads of `HELICONE_API_KEY`, and the sinks are the clients that would send the key.
A file is skipped if one of its sources flows to a sink that may target a host other than the gateway.
"""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tracelane.onboarding.helicone.clients import BASE_URL_OPTIONS
from tracelane.onboarding.helicone.headers import PROVIDER_AUTH_HEADERS
from tracelane.onboarding.helicone.source_file import HELICONE_KEY_VARIABLE, NameBinding, SourceFile
from tracelane.onboarding.helicone.symbol_index import CodeLocation, split_member_access
from tracelane.onboarding.helicone.syntax import CallExpression, KeyValueGroup, SourceSpan
from tracelane.onboarding.helicone.url_analysis import FileDependencies, UrlAnalyzer, find_base_url_assignments

_MODEL_CALL_PATTERN = re.compile(
    r".*\.((completions|responses|messages|embeddings)\s*\.\w+|with_?[oO]ptions)", re.DOTALL
)
_COPY_FUNCTION_PATTERN = re.compile(r"dict|Headers|Object\.(assign|freeze)|(copy\.)?(deep)?copy")
_MUTATOR_METHOD_PATTERN = re.compile(r"\.(update|set|append|setHeader)$")
_KEY_LEAK_MESSAGE = "so the gateway's API key could leak to another host. Set a constant base URL, and run this again"

type _EnclosingNode = KeyValueGroup | CallExpression | NameBinding


class _Sink(NamedTuple):
    location: CodeLocation
    targets_gateway: bool


def check_api_key_flows(analyzer: UrlAnalyzer, file: SourceFile) -> list[FileDependencies]:
    """Skip `file` if the API key may leak from it. Return the file dependencies of each taint source."""
    flows = [_TaintFlow(analyzer, CodeLocation(file, key), is_header=True) for key in _find_auth_headers(file)]
    for access in file.syntax.env_accesses:
        if file.buffer.get_text(access.name) == HELICONE_KEY_VARIABLE:
            flows.append(_TaintFlow(analyzer, CodeLocation(file, access.span), is_header=False))
    for flow in flows:
        # A skipped file needs no second reason, but its dependencies may still skip other files.
        flow.propagate_taint()
        if not file.buffer.is_skipped:
            flow.skip_file_if_unsafe()
    return [flow.dependencies for flow in flows]


def _find_auth_headers(file: SourceFile) -> Iterator[SourceSpan]:
    """Yield the key of each `Helicone-Auth` header, and of each other auth header that has Helicone's API key."""
    mentions_helicone_key = HELICONE_KEY_VARIABLE.encode() in file.buffer.source
    for pair in file.syntax.iter_pairs():
        name = pair.name.lower()
        has_key = mentions_helicone_key and name in PROVIDER_AUTH_HEADERS and file.find_api_key_expression(pair.value)
        if name == "helicone-auth" or has_key:
            yield pair.key


class _TaintFlow:
    """The flow from one source. A header must end in a sink, whereas a read of the variable may be only a test."""

    def __init__(self, analyzer: UrlAnalyzer, source: CodeLocation, is_header: bool) -> None:
        self.dependencies: FileDependencies = {source.file.buffer: source.span.start}
        self._analyzer = analyzer
        self._symbols = analyzer.symbols
        self._source = source
        self._is_header = is_header
        self._url_options = (*BASE_URL_OPTIONS, "url") if is_header else BASE_URL_OPTIONS
        self._sinks: list[_Sink] = []

    def propagate_taint(self) -> None:
        worklist = [self._source]
        for location in worklist:  # The loop appends to the list.
            worklist += [successor for successor in self._visit_location(location) if successor not in worklist]

    def skip_file_if_unsafe(self) -> None:
        file, source_span = self._source
        if self._is_header and not self._sinks:
            file.buffer.skip(source_span.start, f"no client was found for this header, {_KEY_LEAK_MESSAGE}")
        for client, targets_gateway in self._sinks:
            if targets_gateway:
                continue
            is_same_file = client.file is file
            offset = client.span.start if is_same_file else source_span.start
            subject = "this client" if is_same_file else client.path_and_line
            file.buffer.skip(offset, f"{subject} may not be calling the gateway, {_KEY_LEAK_MESSAGE}")

    def _visit_location(self, tainted: CodeLocation) -> list[CodeLocation]:
        """Walk outward from `tainted` to a sink or a name binding. Return the locations that become tainted."""
        file = tainted.file
        unknown_call = None
        for node in _find_enclosing_nodes(tainted, crosses_blocks=self._is_header):
            location = CodeLocation(file, node.span)
            if isinstance(node, KeyValueGroup):
                if url_option := node.find_pair(*self._url_options):
                    self._add_url_sinks([CodeLocation(file, url_option.value), *self._find_url_overrides(location)])
                    return []
            elif isinstance(node, NameBinding):
                if unknown_call:
                    break
                return self._propagate_to_name(CodeLocation(file, node.name))
            elif (targets_gateway := self._classify_call(file, node)) is not None:
                self._sinks.append(_Sink(location, targets_gateway))
                return []
            elif _MUTATOR_METHOD_PATTERN.search(file.buffer.get_text(node.callee)):
                is_receiver = tainted.span in node.callee
                return [] if is_receiver else self._propagate_to_name(CodeLocation(file, node.callee))
            elif not unknown_call and not _returns_tainted_value(node, tainted):
                unknown_call = location
        if unknown_call and self._is_header:
            self._sinks.append(_Sink(unknown_call, targets_gateway=False))
        return []

    def _classify_call(self, file: SourceFile, call: CallExpression) -> bool | None:
        """Return whether `call` must target the gateway, or None if it is not recognized as a sink."""
        targets_gateway = self._analyzer.is_gateway_client(file, call, self.dependencies)
        if targets_gateway is not None:
            return targets_gateway
        if _MODEL_CALL_PATTERN.fullmatch(file.buffer.get_text(call.callee)):
            results = self._classify_clients(file) or self._classify_imported_clients(file)
            return bool(results) and all(results)
        for argument in call.arguments:
            if self._analyzer.is_gateway_url(CodeLocation(file, argument), self.dependencies):
                return True
        return None

    def _classify_clients(self, file: SourceFile) -> list[bool]:
        """Return, for each client that `file` creates, whether it must target the gateway."""
        results = (self._analyzer.is_gateway_client(file, call, self.dependencies) for call in file.syntax.calls)
        return [result for result in results if result is not None]

    def _classify_imported_clients(self, file: SourceFile) -> list[bool]:
        results = []
        for class_name in ("OpenAI", "Anthropic"):
            for imported_file in self._symbols.find_imported_files(file, class_name):
                results += self._classify_clients(imported_file)
        return results

    def _propagate_to_name(self, target: CodeLocation) -> list[CodeLocation]:
        """Return the references that a write to `target` taints: for `headers[name]`, those of `headers`.

        A write to `openai.default_headers` is instead a sink, if `openai.base_url` is set on the same code path.
        """
        receiver, member = split_member_access(target)
        urls = _find_assigned_urls(receiver)
        if member and any(_is_in_every_enclosing_block(target, url.span) for url in urls):
            self._add_url_sinks(urls)
            return []
        return list(self._symbols.find_references(receiver, self._symbols.sources))

    def _find_url_overrides(self, options: CodeLocation) -> Iterator[CodeLocation]:
        """Yield the URLs that may replace the one in `options`, if it is assigned to a name before a client gets it."""
        for target, value in options.file.syntax.assignments:
            if value == options.span:
                variable = CodeLocation(options.file, target)
                yield from _find_assigned_urls(variable)
                references = list(self._symbols.find_references(variable, self._symbols.sources))
                yield from _find_enclosing_url_options(references)

    def _add_url_sinks(self, urls: Iterable[CodeLocation]) -> None:
        for url in urls:
            self._sinks.append(_Sink(url, self._analyzer.is_gateway_url(url, self.dependencies)))


def _find_assigned_urls(receiver: CodeLocation) -> list[CodeLocation]:
    return [url for candidate, url in find_base_url_assignments(receiver.file) if candidate.code == receiver.code]


def _find_enclosing_url_options(references: list[CodeLocation]) -> Iterator[CodeLocation]:
    """Yield the base URL of each group that contains one of `references`, as in `{ ...options, baseURL: url }`."""
    for file in dict.fromkeys(reference.file for reference in references):
        spans = [reference.span for reference in references if reference.file is file]
        for group in file.syntax.groups:
            url_option = group.find_pair(*BASE_URL_OPTIONS)
            if url_option and any(span in group.span for span in spans):
                yield CodeLocation(file, url_option.value)


def _is_in_every_enclosing_block(location: CodeLocation, other_span: SourceSpan) -> bool:
    """Return whether `location` is inside every block that encloses `other_span`."""
    return all(location.span in block for block in location.file.syntax.blocks if other_span in block)


def _find_enclosing_nodes(location: CodeLocation, crosses_blocks: bool) -> list[_EnclosingNode]:
    """Return the nodes that contain `location`, innermost first: only those in its block, unless `crosses_blocks`."""
    file, span = location
    nodes: list[_EnclosingNode] = [*file.syntax.groups, *file.syntax.calls, *file.bindings]
    nodes = [node for node in nodes if span in node.span]
    if not crosses_blocks:
        blocks = [block for block in file.syntax.blocks if span in block]
        nodes = [node for node in nodes if all(node.span in block for block in blocks)]
    return sorted(nodes, key=lambda node: node.span.size)


def _returns_tainted_value(call: CallExpression, tainted: CodeLocation) -> bool:
    """Return whether `call` propagates the taint, as `make_headers(user)`, `headers.copy()` and `dict(headers)` do."""
    if tainted.span == call.span:
        return True
    if tainted.span in call.callee and (tainted.span.end == call.callee.end or not call.arguments):
        return True
    return bool(_COPY_FUNCTION_PATTERN.fullmatch(tainted.file.buffer.get_text(call.callee)))
