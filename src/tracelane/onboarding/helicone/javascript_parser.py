"""Builds the syntax index of a JavaScript or TypeScript file with tree-sitter."""

import re

import tree_sitter_typescript
from tree_sitter import Language, Node, Parser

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

# `<T>x` is a type assertion in one grammar and JSX in the other.
_TYPESCRIPT_GRAMMAR = Language(tree_sitter_typescript.language_typescript())
_TSX_GRAMMAR = Language(tree_sitter_typescript.language_tsx())
_ENV_OBJECT_PATTERN = re.compile(r"(process|Bun|import\.meta)\??\.env")
_WRAPPER_NODE_TYPES = {f"{kind}_expression" for kind in ("non_null", "as", "satisfies", "parenthesized", "await")}
_MAX_NESTING_DEPTH = 500


def parse_javascript(source: bytes, has_jsx: bool) -> Node:
    """Return the root of the syntax tree, or raise `SourceParseError` with the line of the first error."""
    root = Parser(_TSX_GRAMMAR if has_jsx else _TYPESCRIPT_GRAMMAR).parse(source).root_node
    if root.has_error:
        line_number = source.count(b"\n", 0, _find_error_node(root).start_byte) + 1
        raise SourceParseError("it has a syntax error", line_number)
    return root


def index_javascript(source: bytes, has_jsx: bool) -> SyntaxIndex:
    """Return the syntax index of `source`, or raise `SourceParseError`."""
    return _JavaScriptIndexer().build_index(parse_javascript(source, has_jsx))


class _JavaScriptIndexer:
    """Fills a `SyntaxIndex`, with one `visit_<node type>` method for each relevant tree-sitter node type."""

    def __init__(self) -> None:
        self._index = SyntaxIndex()

    def build_index(self, root: Node) -> SyntaxIndex:
        stack = [(root, 0)]
        while stack:
            node, depth = stack.pop()
            if depth > _MAX_NESTING_DEPTH:
                raise SourceParseError(f"its nesting exceeds the limit of {_MAX_NESTING_DEPTH} levels")
            if node.is_named and (visit_node := getattr(self, f"visit_{node.type}", None)):
                visit_node(node)
            stack += [(child, depth + 1) for child in reversed(node.children)]
        return self._index

    def visit_comment(self, node: Node) -> None:
        self._index.comments.append(_get_span(node))

    def visit_identifier(self, node: Node) -> None:
        self._index.identifiers.append(_get_span(node))

    visit_shorthand_property_identifier = visit_identifier

    def visit_type_identifier(self, node: Node) -> None:
        self._index.identifiers.append(_get_span(node))
        self._index.annotations.append(_get_span(node))

    def visit_string(self, node: Node) -> None:
        content = _get_content_span(node)
        self._index.string_literals.append(StringLiteral(content, has_suffix=_is_followed_by_plus(node)))
        self._index.prefixes[_get_span(node)] = [content]

    def visit_template_string(self, node: Node) -> None:
        parts = node.named_children
        if parts:
            substitutions = _get_children(parts[0])
            head = substitutions[0] if substitutions else parts[0]
            self._index.prefixes[_get_span(node)] = [_get_unwrapped_span(head)]
        for part in parts:
            if part.type == "string_fragment":
                has_suffix = part.end_byte < node.end_byte - 1 or _is_followed_by_plus(node)
                self._index.string_literals.append(StringLiteral(_get_span(part), has_suffix))

    def visit_parenthesized_expression(self, node: Node) -> None:
        self._index.prefixes[_get_span(node)] = [_get_unwrapped_span(node)]

    visit_non_null_expression = visit_as_expression = visit_satisfies_expression = visit_parenthesized_expression

    def visit_ternary_expression(self, node: Node) -> None:
        branches = [_get_field(node, "consequence"), _get_field(node, "alternative")]
        self._index.prefixes[_get_span(node)] = [_get_unwrapped_span(branch) for branch in branches]

    def visit_binary_expression(self, node: Node) -> None:
        left_operand = _get_unwrapped_span(_get_field(node, "left"))
        operator = _get_text(_get_field(node, "operator"))
        if operator in ("??", "||"):
            self._index.or_operands[_get_span(node)] = (left_operand, _get_unwrapped_span(_get_field(node, "right")))
        elif operator == "+":
            self._index.prefixes[_get_span(node)] = [left_operand]

    def visit_function_declaration(self, node: Node) -> None:
        name = node.child_by_field_name("name")
        self._index.functions.append(FunctionDefinition(_get_span(node), _get_span(name) if name else None))
        if parameter := node.child_by_field_name("parameter"):  # `x => ...` has no parameter list.
            self._add_assignment(parameter, None)

    visit_method_definition = visit_function_expression = visit_arrow_function = visit_function_declaration

    def visit_statement_block(self, node: Node) -> None:
        self._index.blocks.append(_get_span(node))

    visit_else_clause = visit_switch_case = visit_statement_block

    def visit_if_statement(self, node: Node) -> None:
        self.visit_statement_block(_get_field(node, "consequence"))

    def visit_object(self, node: Node) -> None:
        properties = _get_children(node)
        pairs = [pair for pair in map(_build_pair, properties) if pair]
        group = KeyValueGroup(
            pairs,
            _get_span(node),
            callee=_find_receiving_callee(node),
            is_complete=len(pairs) == len(properties),
            insertion_offset=properties[0].start_byte if properties else node.end_byte - 1,
        )
        self._index.groups.append(group)

    def visit_new_expression(self, node: Node) -> None:
        constructor = _get_field(node, "constructor")
        self._add_call(node, constructor)
        arguments = node.child_by_field_name("arguments")
        if arguments and not _get_children(arguments):
            empty_options = KeyValueGroup(
                pairs=[],
                span=_get_span(arguments),
                callee=_get_span(constructor),
                insertion_offset=node.end_byte - 1,
                has_delimiters=False,
            )
            self._index.groups.append(empty_options)

    def visit_call_expression(self, node: Node) -> None:
        callee = _get_field(node, "function")
        self._add_call(node, callee)
        arguments = _get_children(node.child_by_field_name("arguments"))
        if not arguments or arguments[0].type != "string":
            return
        callee_name = _get_text(callee)
        if callee_name == "Deno.env.get":
            self._index.env_accesses.append(EnvAccess(_get_content_span(arguments[0]), _get_span(node)))
        elif callee_name in ("require", "import"):
            self._add_import_call(node, _get_unquoted_text(arguments[0]), is_require=callee_name == "require")
        elif callee_name.endswith((".set", ".append", ".setHeader")) and len(arguments) == 2:
            self._add_single_pair_group(node, key=arguments[0], value=arguments[1])

    def visit_member_expression(self, node: Node) -> None:
        member = node.child_by_field_name("property") or _get_field(node, "index")
        if member.type in ("string", "property_identifier") and _is_env_object(_get_field(node, "object")):
            is_write = _get_text(node.next_sibling) in ("=", "||=", "??=")
            self._index.env_accesses.append(EnvAccess(_get_content_span(member), _get_span(node), is_write=is_write))

    visit_subscript_expression = visit_member_expression

    def visit_variable_declarator(self, node: Node) -> None:
        target = _get_field(node, "name")
        value = node.child_by_field_name("value")
        if target.type == "object_pattern" and _is_env_object(value):
            self._add_env_destructuring(target)
        else:
            self._add_assignment(target, value)

    def visit_public_field_definition(self, node: Node) -> None:
        if value := node.child_by_field_name("value"):
            self._add_assignment(_get_field(node, "name"), value)

    def visit_assignment_expression(self, node: Node) -> None:
        target = _get_field(node, "left")
        value = _get_field(node, "right")
        self._add_assignment(target, value)
        subscript = target.child_by_field_name("index")
        if subscript and subscript.type == "string":
            self._add_single_pair_group(node, subscript, value)

    def visit_required_parameter(self, node: Node) -> None:
        if target := node.child_by_field_name("pattern") or node.child_by_field_name("left"):
            self._add_assignment(target, None)

    visit_optional_parameter = visit_for_in_statement = visit_required_parameter

    def visit_import_statement(self, node: Node) -> None:
        if module := node.child_by_field_name("source"):
            span = SourceSpan(node.start_byte, module.end_byte)
            self._index.imports.append(ImportStatement(span, _get_unquoted_text(module), _get_imported_names(node)))

    visit_export_statement = visit_import_statement

    def _add_call(self, node: Node, callee: Node) -> None:
        arguments = [_get_span(argument) for argument in _get_children(node.child_by_field_name("arguments"))]
        self._index.calls.append(CallExpression(_get_span(node), _get_span(callee), arguments))

    def _add_import_call(self, call: Node, module: str, is_require: bool) -> None:
        """Index `require(module)`, with the names that it is destructured into, or `import(module)`."""
        declaration = call
        if is_require and call.parent and call.parent.type == "variable_declarator":
            declaration = call.parent
        names = {}
        for binding in _get_children(declaration.child_by_field_name("name")):
            local_name = _get_text(binding.child_by_field_name("value") or binding)
            names[local_name] = _get_text(binding.child_by_field_name("key") or binding)
        self._index.imports.append(ImportStatement(_get_span(declaration), module, names, is_require))

    def _add_env_destructuring(self, pattern: Node) -> None:
        """Index each binding of `const { NAME, OTHER: local } = process.env`."""
        for binding in _get_children(pattern):
            variable = binding.child_by_field_name("key") or binding.child_by_field_name("left") or binding
            target = binding.child_by_field_name("value") or variable
            name = _get_content_span(variable)
            self._index.env_accesses.append(EnvAccess(name, None, is_shorthand=binding.type != "pair_pattern"))
            self._index.assignments.append(Assignment(_get_span(target), name))

    def _add_single_pair_group(self, node: Node, key: Node, value: Node) -> None:
        pair = KeyValuePair(_get_unquoted_text(key), _get_span(key), _get_span(value), _get_span(node))
        self._index.groups.append(KeyValueGroup([pair], _get_span(node), is_complete=False))

    def _add_assignment(self, target: Node, value: Node | None) -> None:
        self._index.assignments.append(Assignment(_get_span(target), _get_unwrapped_span(value) if value else None))


def _find_error_node(node: Node) -> Node:
    """Return the first innermost descendant of `node` that has a syntax error."""
    while invalid_child := next((child for child in node.children if child.has_error), None):
        node = invalid_child
    return node


def _find_receiving_callee(argument: Node) -> SourceSpan | None:
    """Return the function or constructor to which `argument` is passed directly, if any."""
    argument_list = argument.parent
    if not argument_list or argument_list.type != "arguments" or not argument_list.parent:
        return None
    call = argument_list.parent
    return _get_span(call.child_by_field_name("constructor") or _get_field(call, "function"))


def _get_imported_names(statement: Node) -> dict[str, str]:
    """Map each local name that `statement` binds to its exported name."""
    bindings = []
    for clause in _get_children(statement):
        if clause.type == "import_clause":
            bindings += _get_children(clause)
    names = {}
    for binding in bindings:
        if binding.type != "named_imports":
            names[_get_text(binding)] = "default"
            continue
        for specifier in _get_children(binding):
            exported_name = _get_field(specifier, "name")
            names[_get_text(specifier.child_by_field_name("alias") or exported_name)] = _get_text(exported_name)
    return names


def _build_pair(node: Node) -> KeyValuePair | None:
    """Return the pair for an object property, or None for a spread or a method."""
    span = _get_span(node)
    if node.type == "shorthand_property_identifier":
        return KeyValuePair(_get_text(node), key=span, value=span, span=span)
    if node.type != "pair":
        return None
    key = _get_field(node, "key")
    return KeyValuePair(_get_unquoted_text(key), _get_span(key), _get_span(_get_field(node, "value")), span)


def _is_env_object(node: Node | None) -> bool:
    return bool(_ENV_OBJECT_PATTERN.fullmatch(_get_text(node)))


def _is_followed_by_plus(node: Node) -> bool:
    return _get_text(node.next_sibling) == "+"


def _get_span(node: Node) -> SourceSpan:
    return SourceSpan(node.start_byte, node.end_byte)


def _get_content_span(node: Node) -> SourceSpan:
    """Return the span of `node`, without the quotes if it is a string."""
    return SourceSpan(node.start_byte + 1, node.end_byte - 1) if node.type == "string" else _get_span(node)


def _get_unwrapped_span(node: Node) -> SourceSpan:
    """Return the span of the expression inside any parentheses, type assertions and `await`."""
    while node.type in _WRAPPER_NODE_TYPES:
        node = _get_children(node)[0]
    return _get_span(node)


def _get_text(node: Node | None) -> str:
    return node.text.decode() if node and node.text else ""


def _get_unquoted_text(node: Node) -> str:
    return _get_text(node).strip("\"'")


def _get_children(node: Node | None) -> list[Node]:
    """Return the named children of `node`, without comments."""
    return [child for child in node.named_children if child.type != "comment"] if node else []


def _get_field(node: Node, name: str) -> Node:
    child = node.child_by_field_name(name)
    assert child, f"the grammar requires the field {name!r} in every {node.type}"
    return child
