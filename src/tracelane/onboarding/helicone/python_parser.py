"""Builds the syntax index of a Python file with LibCST."""

import ast
import re
import warnings
from collections.abc import Sequence

import libcst as cst
from libcst.helpers import get_full_name_for_node
from libcst.metadata import ByteSpanPositionProvider, MetadataWrapper

from tracelane.onboarding.helicone.syntax import (
    Assignment,
    CallExpression,
    EnvAccess,
    FunctionDefinition,
    ImportStatement,
    KeyValueGroup,
    KeyValuePair,
    SourceParseError,
    SourceSpan,
    StringLiteral,
    SyntaxIndex,
)

_ENVIRON_PATTERN = re.compile(r"(\w+\.)?environ")
_GETENV_PATTERN = re.compile(r"(\w+\.)?(getenv|environ\.get)")
_NESTING_ERROR = "it is nested too deeply to parse"
_SYNTAX_ERROR = "it is not valid Python"


def index_python(source: bytes) -> SyntaxIndex:
    """Return the syntax index of `source`, or raise `SourceParseError`."""
    text = source.decode()
    try:
        _parses_with_ast(text)  # Raises for nesting that would crash LibCST.
        module = cst.parse_module(text, cst.PartialParserConfig(encoding="utf-8"))
        if module.code.rstrip("\r\n") != text.rstrip("\r\n"):
            raise SourceParseError("the parser cannot preserve its whitespace")
        return _PythonIndexer(source, module).build_index()
    except cst.ParserSyntaxError as error:
        raise SourceParseError(_SYNTAX_ERROR, error.raw_line) from None
    except cst.CSTValidationError:
        raise SourceParseError(_SYNTAX_ERROR) from None
    except RecursionError, MemoryError:
        raise SourceParseError(_NESTING_ERROR) from None


def validate_python(source: bytes) -> None:
    """Raise `SourceParseError` if `source` does not parse."""
    # `ast` is much faster, but LibCST accepts syntax that is newer than this interpreter.
    if not _parses_with_ast(source.decode()):
        index_python(source)


def _parses_with_ast(text: str) -> bool:
    """Return whether this interpreter parses `text`. Raise `SourceParseError` if it is nested too deeply."""
    try:
        with warnings.catch_warnings(action="ignore"):
            ast.parse(text)
    except (SyntaxError, ValueError) as error:
        if "too many" in str(error):
            raise SourceParseError(_NESTING_ERROR) from None
        return False
    except RecursionError, MemoryError:
        raise SourceParseError(_NESTING_ERROR) from None
    return True


def _matches_dotted_name(node: cst.CSTNode, pattern: re.Pattern[str]) -> bool:
    return isinstance(node, cst.Name | cst.Attribute) and bool(pattern.fullmatch(get_full_name_for_node(node) or ""))


class _SpanMetadataWrapper(MetadataWrapper):
    def visit_batched(self, *_: object, **__: object) -> cst.Module:
        """Skip the traversal that LibCST would make with an empty batch: byte spans need no visitor."""
        return self.module


class _PythonIndexer:
    """Fills a `SyntaxIndex`, with one `visit_<node type>` method for each relevant LibCST node type."""

    def __init__(self, source: bytes, module: cst.Module) -> None:
        self._source = source
        self._index = SyntaxIndex()
        self._positions = _SpanMetadataWrapper(module, unsafe_skip_copy=True).resolve(ByteSpanPositionProvider)
        self._docstrings: set[cst.CSTNode] = set()
        self._left_operands: set[cst.CSTNode] = set()
        self._assignment_targets: set[cst.CSTNode] = set()

    def build_index(self) -> SyntaxIndex:
        # The position table already lists every node, so sorting it into preorder saves a second traversal.
        nodes = [node for node in reversed(list(self._positions)) if hasattr(self, f"visit_{type(node).__name__}")]
        nodes.sort(key=lambda node: (self._positions[node].start, -self._positions[node].length))
        for node in nodes:
            getattr(self, f"visit_{type(node).__name__}")(node)
        return self._index

    def visit_Module(self, node: cst.Module) -> None:
        statements = node.body if node.get_docstring() is None else node.body[1:]
        for statement in statements:
            decorators = getattr(statement, "decorators", ())
            offset = self._get_span(decorators[0] if decorators else statement).start
            if not self._source.startswith(b"from __future__", offset):
                self._index.import_offset = offset
                return

    def visit_Comment(self, node: cst.Comment) -> None:
        self._index.comments.append(self._get_span(node))

    def visit_Expr(self, node: cst.Expr) -> None:
        if isinstance(node.value, cst.SimpleString):
            self._index.comments.append(self._get_span(node))
            self._docstrings.add(node.value)

    def visit_Name(self, node: cst.Name) -> None:
        self._index.identifiers.append(self._get_span(node))

    def visit_Annotation(self, node: cst.Annotation) -> None:
        self._index.annotations.append(self._get_span(node.annotation))

    def visit_BinaryOperation(self, node: cst.BinaryOperation | cst.ConcatenatedString) -> None:
        self._left_operands.add(node.left)
        self._add_prefixes(node, node.left)

    visit_ConcatenatedString = visit_BinaryOperation

    def visit_IfExp(self, node: cst.IfExp) -> None:
        self._add_prefixes(node, node.body, node.orelse)

    def visit_BooleanOperation(self, node: cst.BooleanOperation) -> None:
        if isinstance(node.operator, cst.Or):
            self._index.or_operands[self._get_span(node)] = (self._get_span(node.left), self._get_span(node.right))

    def visit_FunctionDef(self, node: cst.FunctionDef) -> None:
        self._index.functions.append(FunctionDefinition(self._get_span(node), self._get_span(node.name)))

    def visit_IndentedBlock(self, node: cst.BaseSuite) -> None:
        self._index.blocks.append(self._get_span(node))

    visit_SimpleStatementSuite = visit_IndentedBlock

    def visit_SimpleString(self, node: cst.SimpleString) -> None:
        if node not in self._docstrings:
            content = self._get_content_span(node)
            self._index.string_literals.append(StringLiteral(content, has_suffix=node in self._left_operands))
            self._index.prefixes[self._get_span(node)] = [content]

    def visit_FormattedString(self, node: cst.FormattedString) -> None:
        if node.parts:
            head = node.parts[0]
            self._add_prefixes(node, head.expression if isinstance(head, cst.FormattedStringExpression) else head)
        for part in node.parts:
            if isinstance(part, cst.FormattedStringText):
                has_suffix = part is not node.parts[-1] or node in self._left_operands
                self._index.string_literals.append(StringLiteral(self._get_span(part), has_suffix))

    def visit_Dict(self, node: cst.Dict) -> None:
        pairs = [
            self._build_pair(element.key.raw_value, element.key, element)
            for element in node.elements
            if isinstance(element, cst.DictElement) and isinstance(element.key, cst.SimpleString)
        ]
        self._add_group(node, pairs, node.elements)

    def visit_Call(self, node: cst.Call) -> None:
        callee = self._get_span(node.func)
        pairs = [
            self._build_pair(argument.keyword.value, argument.keyword, argument)
            for argument in node.args
            if argument.keyword
        ]
        self._add_group(node, pairs, node.args, callee)
        arguments = [self._get_span(argument.value) for argument in node.args]
        self._index.calls.append(CallExpression(self._get_span(node), callee, arguments))
        if node.args and _matches_dotted_name(node.func, _GETENV_PATTERN):
            default = arguments[1] if len(arguments) > 1 else None
            self._add_env_access(node.args[0].value, node, default)

    def visit_Subscript(self, node: cst.Subscript) -> None:
        subscript = node.slice[0].slice
        if _matches_dotted_name(node.value, _ENVIRON_PATTERN) and isinstance(subscript, cst.Index):
            self._add_env_access(subscript.value, node)

    def visit_Comparison(self, node: cst.Comparison) -> None:
        if _matches_dotted_name(node.comparisons[0].comparator, _ENVIRON_PATTERN):
            self._add_env_access(node.left, None)

    def visit_Assign(self, node: cst.Assign) -> None:
        for assign_target in node.targets:
            self._add_assignment(assign_target.target, node.value)

    def visit_AnnAssign(self, node: cst.AnnAssign) -> None:
        self._add_assignment(node.target, node.value)

    def visit_WithItem(self, node: cst.WithItem) -> None:
        if node.asname:
            self._add_assignment(node.asname.name, node.item)

    def visit_For(self, node: cst.For | cst.CompFor) -> None:
        for target in getattr(node.target, "elements", ()) or [node.target]:
            self._add_assignment(target.value if isinstance(target, cst.Element) else target, None)

    visit_CompFor = visit_For

    def visit_Param(self, node: cst.Param) -> None:
        self._add_assignment(node.name, None)

    def visit_Import(self, node: cst.Import | cst.LazyImport) -> None:
        for alias in node.names:
            names = {alias.evaluated_alias: "*"} if alias.evaluated_alias else {}
            self._index.imports.append(ImportStatement(self._get_span(node), alias.evaluated_name, names))

    visit_LazyImport = visit_Import

    def visit_ImportFrom(self, node: cst.ImportFrom | cst.LazyImportFrom) -> None:
        aliases = () if isinstance(node.names, cst.ImportStar) else node.names
        names = {alias.evaluated_alias or alias.evaluated_name: alias.evaluated_name for alias in aliases}
        module = "." * len(node.relative) + (get_full_name_for_node(node.module or "") or "")
        self._index.imports.append(ImportStatement(self._get_span(node), module, names))

    visit_LazyImportFrom = visit_ImportFrom

    def _build_pair(self, name: str, key: cst.CSTNode, element: cst.DictElement | cst.Arg) -> KeyValuePair:
        return KeyValuePair(name, self._get_span(key), self._get_span(element.value), self._get_span(element))

    def _add_group(
        self,
        node: cst.CSTNode,
        pairs: list[KeyValuePair],
        elements: Sequence[cst.CSTNode],
        callee: SourceSpan | None = None,
    ) -> None:
        span = self._get_span(node)
        is_complete = len(pairs) == len(elements)
        insertion_offset = pairs[0].span.start if pairs else span.end - 1
        self._index.groups.append(KeyValueGroup(pairs, span, callee, is_complete, insertion_offset))

    def _add_prefixes(self, node: cst.CSTNode, *prefixes: cst.CSTNode) -> None:
        self._index.prefixes[self._get_span(node)] = [self._get_span(prefix) for prefix in prefixes]

    def _add_env_access(
        self, name: cst.BaseExpression, expression: cst.CSTNode | None, default: SourceSpan | None = None
    ) -> None:
        if isinstance(name, cst.SimpleString):
            access = EnvAccess(
                name=self._get_content_span(name),
                expression=self._get_span(expression) if expression else None,
                is_write=expression in self._assignment_targets,
                default=default,
            )
            self._index.env_accesses.append(access)

    def _add_assignment(self, target: cst.CSTNode, value: cst.BaseExpression | None) -> None:
        self._assignment_targets.add(target)
        if value and isinstance(target, cst.Subscript):
            self._add_item_assignment(target, value)
        self._index.assignments.append(Assignment(self._get_span(target), self._get_span(value) if value else None))

    def _add_item_assignment(self, target: cst.Subscript, value: cst.BaseExpression) -> None:
        """Index `mapping["name"] = value` as a group of one pair."""
        subscript = target.slice[0].slice
        if isinstance(subscript, cst.Index) and isinstance(subscript.value, cst.SimpleString):
            key = subscript.value
            span = SourceSpan(self._get_span(target).start, self._get_span(value).end)
            pair = KeyValuePair(key.raw_value, self._get_span(key), self._get_span(value), span)
            self._index.groups.append(KeyValueGroup([pair], span, is_complete=False))

    def _get_span(self, node: cst.CSTNode) -> SourceSpan:
        position = self._positions[node]
        return SourceSpan(position.start, position.start + position.length)

    def _get_content_span(self, node: cst.SimpleString) -> SourceSpan:
        """Return the span of `node` without its prefix and quotes."""
        span = self._get_span(node)
        return SourceSpan(span.start + len(node.prefix) + len(node.quote), span.end - len(node.quote))
