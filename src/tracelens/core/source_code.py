"""Static analysis of the user's Python source: which files are the project's, and what a definition refers to."""

import ast
import copy
import json
import linecache
import os
import re
import site
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import tracelens
from tracelens.support.secret_detection import is_secret_name

type Definition = ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
type DottedName = tuple[str, ...]

_FUNCTION_NODES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_COMPREHENSION_NODES = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_CONSTRUCTOR_NAMES = ("__init__", "__post_init__", "model_post_init")
_MUTATING_METHODS = {
    *("add", "append", "appendleft", "clear", "discard", "extend", "insert"),
    *("pop", "popitem", "popleft", "remove", "setdefault", "update"),
}
# A value computed from one of these differs between runs or machines.
_VOLATILE_SOURCES = {
    *("time", "time_ns", "monotonic", "perf_counter", "now", "utcnow", "today", "uuid1", "uuid4", "uuid7"),
    *("random", "randint", "secrets", "urandom", "token_hex", "tempfile", "mkdtemp", "__name__"),
    *("getpid", "getcwd", "cwd", "home", "gethostname", "getuser", "platform", "cpu_count", "is_available"),
}
# Environment variables that describe the machine or the CI job.
_MACHINE_VARIABLE = re.compile(
    r"(GITHUB|GITLAB|CI|RUNNER)(_\w+)?|(\w+_)?(URL|URI|DSN|BASE|ENDPOINT|HOST|PORT|REGION|LOG_LEVEL|HOME|BIN|ENV|USER"
    r"|DB|DATABASE|PROJECT|PROJECT_ID|ORG|ORG_ID|PROFILE|LOCATION)"
)


def is_project_file(filename: str) -> bool:
    """Return whether `filename` belongs to neither the standard library nor an installed package."""
    return not filename.startswith(_get_library_prefixes())


@cache
def _get_library_prefixes() -> tuple[str, ...]:
    directories = {sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib", "scripts")}
    directories |= {*site.getsitepackages(), site.getusersitepackages(), *tracelens.__path__}
    return (*(directory + os.sep for directory in directories), "<frozen ")


@cache
def find_locally_installed_packages(site_directory: Path) -> set[str]:
    """Return the top-level packages in `site_directory` that were installed from a local path, as by `pip install .`"""
    packages = set()
    for path in site_directory.glob("*.dist-info/direct_url.json"):
        with suppress(OSError, ValueError, KeyError):
            # Conda's packages record the directory of their build, which does not exist here.
            if Path.from_uri(json.loads(path.read_bytes())["url"]).exists():
                installed_files = path.with_name("RECORD").read_text("utf-8").splitlines()
                packages |= {re.split(r"[/.,]", line)[0] for line in installed_files}
    return packages


class SourceFile:
    """A parsed file. It is empty if its source is unavailable."""

    def __init__(self, filename: str) -> None:
        linecache.checkcache(filename)
        try:
            self._tree = ast.parse("".join(linecache.getlines(filename)))
        except SyntaxError, ValueError:
            self._tree = ast.Module()
        self._definitions: dict[tuple[str, int], list[Definition]] = {}
        self._set_names: set[str] = set()
        self.string_literals: set[str] = set()
        for node in ast.walk(self._tree):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                self.string_literals.add(node.value)
            elif isinstance(node, ast.Assign | ast.AnnAssign):
                self._set_names |= {name[-1] for name, value in _list_assignments([node]) if _is_set(value)}
            elif isinstance(node, ast.Lambda):
                self._definitions.setdefault(("<lambda>", node.lineno), []).append(node)
            elif isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
                first_line = min(item.lineno for item in (node, *node.decorator_list))
                self._definitions[node.name, first_line] = [node]
        self._volatile_globals: set[str] = set()
        for statement in self._tree.body:
            self._volatile_globals |= {name[0] for name in self._find_volatile_targets([statement])}

    def find_definitions(self, name: str, first_line: int) -> list[Definition]:
        """Return a list, because several lambdas can start on one line."""
        return self._definitions.get((name, first_line), [])

    def find_global_expressions(self, name: str) -> list[ast.expr]:
        """Return the expressions that top-level statements assign to the variable `name`."""
        aliases = [node.value for node in self._tree.body if isinstance(node, ast.TypeAlias) and node.name.id == name]
        return aliases + [value for target, value in _list_assignments(self._tree.body) if target == (name,)]

    def find_unstable_globals(self) -> set[str]:
        """Return the global variables that a function modifies, or that have a volatile value."""
        names = set(self._volatile_globals)
        for node in ast.walk(self._tree):
            if isinstance(node, ast.Global):
                names.update(node.names)
            elif isinstance(node, _FUNCTION_NODES):
                names |= find_modified_variables(node)
        return names

    def find_unstable_attributes(self, class_node: Definition) -> set[str]:
        """Return the attributes that a method other than the constructor modifies, or that have a volatile value."""
        members = list(ast.iter_child_nodes(class_node))
        attributes = {name[-1] for name in self._find_volatile_targets(members)}
        constructor_names = _find_constructor_names(class_node)
        for member in members:
            if not isinstance(member, ast.FunctionDef | ast.AsyncFunctionDef):
                continue
            names = self._find_volatile_targets(ast.walk(member))
            if member.name not in constructor_names:
                names |= _find_modified_names(member)
            attributes |= {name[1] for name in names if len(name) > 1}
        return attributes

    def _find_volatile_targets(self, statements: Iterable[ast.AST]) -> set[DottedName]:
        return {
            name
            for name, value in _list_assignments(statements)
            if _is_volatile(value) or self._depends_on_set_order(value) or self._copies_volatile_global(value)
        }

    def _copies_volatile_global(self, expression: ast.expr) -> bool:
        """A call or a dict is no copy: it can combine the variable with values that determine the score."""
        nodes = list(ast.walk(expression))
        if any(isinstance(node, ast.Call | ast.Dict | ast.Lambda) for node in nodes):
            return False
        return any(isinstance(node, ast.Name) and node.id in self._volatile_globals for node in nodes)

    def _depends_on_set_order(self, node: ast.AST) -> bool:
        """Return whether `node` builds a sequence from a set, whose order differs between processes."""
        iterables: list[ast.expr] = []
        match node:
            case ast.Set() | ast.SetComp() | ast.Call(func=ast.Name(id="sorted" | "set" | "frozenset")):
                return False
            case ast.Call(func=ast.Name(id="list" | "tuple" | "map") | ast.Attribute(attr="join"), args=iterables):
                pass
            case ast.comprehension(iter=iterable) | ast.Starred(value=iterable) | ast.FormattedValue(value=iterable):
                iterables = [iterable]
        if any(_is_set(item) or self._set_names.intersection(_get_dotted_name(item)[-1:]) for item in iterables):
            return True
        return any(map(self._depends_on_set_order, ast.iter_child_nodes(node)))


def find_field_names(node: ast.AST) -> set[str]:
    """Return the names that a class body, or one statement of it, assigns or annotates."""
    match node:
        case ast.ClassDef(body=statements):
            return {
                name for item in statements if not isinstance(item, ast.ClassDef) for name in find_field_names(item)
            }
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return {name}
        case _:
            return set()


def remove_fields(node: Definition, field_names: set[str]) -> Definition:
    if not isinstance(node, ast.ClassDef):
        return node
    return copy.replace(node, body=[item for item in node.body if not find_field_names(item) & field_names])


def find_modified_variables(node: ast.AST) -> set[str]:
    """Return the variables of enclosing scopes that `node` modifies."""
    modified_names = {name[0] for name in _find_modified_names(node)}
    return modified_names & {name[0] for name in find_free_names(node)}


def find_free_names(
    node: ast.AST, bound_names: frozenset[str] = frozenset(), is_ignored: Callable[[ast.AST], bool] = lambda node: False
) -> Iterator[DottedName]:
    """Yield the names, with the attributes that are read from them, that `node` takes from enclosing scopes."""
    if name := _get_dotted_name(node):
        if name[0] not in bound_names:
            yield name
        for default in node.args[1:] if isinstance(node, ast.Call) else ():
            yield from find_free_names(default, bound_names, is_ignored)
        return
    if isinstance(node, _FUNCTION_NODES + _COMPREHENSION_NODES):
        bound_names |= _find_bound_names(node)
    for field_name, value in ast.iter_fields(node):
        is_function_annotation = field_name == "returns" or isinstance(node, ast.arg)
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, ast.AST) and not is_function_annotation and not is_ignored(child):
                yield from find_free_names(child, bound_names, is_ignored)


def _find_constructor_names(class_node: Definition) -> set[str]:
    """Return the constructors, and the private methods of which they are the only callers in the class."""
    constructor_references: set[str] = set()
    other_references: set[str] = set()
    for member in ast.iter_child_nodes(class_node):
        is_constructor = getattr(member, "name", None) in _CONSTRUCTOR_NAMES
        references = constructor_references if is_constructor else other_references
        references.update(node.attr for node in ast.walk(member) if isinstance(node, ast.Attribute))
    helper_names = {name for name in constructor_references - other_references if name.startswith("_")}
    return {*_CONSTRUCTOR_NAMES, *helper_names}


def _find_bound_names(scope: ast.AST) -> set[str]:
    bound_names = set()
    outer_names = set()
    for node in ast.walk(scope):
        match node:
            case ast.arg(arg=name) | ast.Name(id=name, ctx=ast.Store()):
                bound_names.add(name)
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) if node is not scope:
                bound_names.add(name)
            case ast.ExceptHandler(name=str(name)) | ast.MatchAs(name=str(name)):
                bound_names.add(name)
            case ast.Global(names=names) | ast.Nonlocal(names=names):
                outer_names.update(names)
    return bound_names - outer_names


def _find_modified_names(scope: ast.AST) -> set[DottedName]:
    names = set()
    for node in ast.walk(scope):
        match node:
            case ast.Name(ctx=ast.Store()) | ast.Attribute(ctx=ast.Store()):
                target: ast.expr = node
            case ast.Subscript(ctx=ast.Store() | ast.Del()):
                target = node
            case ast.Call(func=ast.Attribute(value=target, attr=method)) if method in _MUTATING_METHODS:
                pass
            case _:
                continue
        while isinstance(target, ast.Subscript):
            target = target.value
        names.add(_get_dotted_name(target))
    return names - {()}


def _list_assignments(statements: Iterable[ast.AST]) -> list[tuple[DottedName, ast.expr]]:
    assignments = []
    for statement in statements:
        match statement:
            case ast.Assign(value=value, targets=targets):
                assignments += [(_get_dotted_name(target), value) for target in targets]
            case ast.AnnAssign(value=ast.expr() as value, target=target):
                assignments.append((_get_dotted_name(target), value))
    return [(name, value) for name, value in assignments if name]


def _is_set(expression: ast.expr) -> bool:
    match expression:
        case ast.Set() | ast.SetComp() | ast.Call(func=ast.Name(id="set" | "frozenset")):
            return True
        case _:
            return False


def _is_volatile(expression: ast.expr) -> bool:
    nodes = list(ast.walk(expression))
    identifiers = {getattr(node, "id", None) or getattr(node, "attr", None) for node in nodes}
    constants = [str(node.value) for node in nodes if isinstance(node, ast.Constant)]
    # A dict or an object with several settings keeps the others. Its keys' names identify the machine's settings.
    is_single_value = not any(isinstance(node, ast.Dict | ast.keyword) for node in nodes)
    has_machine_variable = is_single_value and any(map(_MACHINE_VARIABLE.fullmatch, constants))
    if identifiers & {"environ", "getenv"} and (has_machine_variable or any(map(is_secret_name, constants))):
        return True
    # A file's content is the same on every machine, although its path is not.
    return bool(identifiers & _VOLATILE_SOURCES) and not identifiers & {"read_text", "read", "open"}


def _get_dotted_name(node: ast.AST) -> DottedName:
    """Return ("a", "b") for `a.b`, `a["b"]` and `a.get("b")`, and an empty tuple for any other kind of node."""
    match node:
        case ast.Name(id=name):
            return (name,)
        case (
            ast.Attribute(value=parent, attr=name)
            | ast.Subscript(value=parent, slice=ast.Constant(value=str(name)))
            | ast.Call(func=ast.Attribute(value=parent, attr="get"), args=[ast.Constant(value=str(name)), *_])
        ):
            prefix = _get_dotted_name(parent)
            return (*prefix, name) if prefix else ()
        case _:
            return ()
