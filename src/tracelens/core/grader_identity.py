"""The identity of a grader: a hash of what determines its scores. Baselines store it, so it must stay stable.

A built-in grader is its class name and its public attributes. A user's grader is also the syntax tree of its classes,
and of the project's functions, classes and constants that those refer to. File and module names are never included.
"""

import ast
import inspect
import os
import re
import sys
from collections import ChainMap
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from enum import Enum
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec, resolve_name
from numbers import Number, Real
from pathlib import Path
from types import FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

from tracelens.core.grader import CompositeGrader, Grader, GraderConfig
from tracelens.core.record import Record, canonical_json, compute_sha256
from tracelens.core.source_code import (
    Definition,
    DottedName,
    SourceFile,
    find_field_names,
    find_free_names,
    find_locally_installed_packages,
    find_modified_variables,
    is_project_file,
    remove_fields,
)
from tracelens.core.syntax_encoding import (
    encode_syntax,
    is_cache_name,
    is_connection_name,
    is_environment_name,
    is_ignored_syntax,
)
from tracelens.support.imports import import_object
from tracelens.support.redaction import redact_text
from tracelens.support.secret_detection import is_secret_name

_HASH_LENGTH = 16
_MAX_DEPTH = 50
_BUILT_IN_PACKAGES = ("tracelens", "tracelane")
_SCORING_CONFIG_FIELDS = {"pass_threshold", "threshold", "model", "temperature"}
# A class with such a name may also have the agent's settings.
_SETTINGS_CLASS_SUFFIXES = ("Settings", "Config")
_GRADER_SETTINGS_NAME = re.compile("Grad|Judge|Rubric|Eval|Scor")
_ABSOLUTE_PATH = re.compile(r"(/|~/|[A-Za-z]:[\\/]|[\w+]+:///).+")


def hash_grader(grader: Grader) -> str:
    return _hash_json(_IdentityEncoder().encode_value(grader))


def hash_model_settings(settings: Record) -> str:
    """Hash the fields of `settings` that affect a model's responses, as opposed to how it is reached."""
    fields = settings.model_dump(exclude_defaults=True) | settings.model_dump(include={"model"})
    return _hash_json({name: value for name, value in fields.items() if not is_connection_name(name)})


class _IdentityEncoder:
    """Converts objects to JSON values. None stands for anything that is not part of an identity."""

    def __init__(self) -> None:
        self._grader_packages: set[str] = set()
        self._secret_values = {value for name, value in os.environ.items() if is_secret_name(name)}
        self._ancestor_ids: list[int] = []
        self._definition_hashes: dict[object, str | None] = {}
        self._read_attribute_names: set[str] = set()
        self._parse_file = cache(SourceFile)
        self._find_unstable_globals = cache(lambda filename: self._parse_file(filename).find_unstable_globals())

    def encode_value(self, value: Any, is_user_value: bool = False) -> Any:
        """`is_user_value` is false for the argument of a built-in grader, in which no key is a connection setting."""
        if id(value) in self._ancestor_ids or len(self._ancestor_ids) > _MAX_DEPTH or _is_proxy(value):
            return None
        self._ancestor_ids.append(id(value))
        try:
            return self._encode_by_type(value, is_user_value)
        finally:
            self._ancestor_ids.pop()

    def _encode_by_type(self, value: Any, is_user_value: bool) -> Any:
        encode = partial(self.encode_value, is_user_value=is_user_value)
        match value:
            case None | bool():
                return value
            case Enum():
                return encode(value.value)
            case str():
                return None if is_user_value and (self._may_be_secret(value) or self._is_local_path(value)) else value
            case int():
                return value
            case Real():
                return int(float(value)) if float(value).is_integer() else float(value)
            case Number() | timedelta() | bytes() | range():
                return str(value)
            case re.Pattern():
                return [str(value.pattern), value.flags]
            case list() | tuple():
                return [encode(item) for item in value]
            case set() | frozenset():
                return sorted(canonical_json(encode(item)) for item in value)
            case MappingProxyType():
                return encode(dict(value))
            case dict() if is_user_value and all(isinstance(key, str) for key in value):
                return self._encode_attributes(value, is_user_value)
            case dict():
                return {canonical_json(encode(key)): encode(item) for key, item in value.items()}
            case partial():
                return encode([value.func, value.args, value.keywords])
            case MethodType():
                return encode([value.__func__, value.__self__])
            case ModuleType():
                return None
            case type() | FunctionType():
                return self._encode_definition(value)
            case GraderConfig():
                return value.model_dump(include=_SCORING_CONFIG_FIELDS, exclude_defaults=True)
            case _:
                return self._encode_instance(value)

    def _may_be_secret(self, text: str) -> bool:
        """An empty string counts, because it is the usual value of a key on a machine that has none."""
        return not text or text in self._secret_values or redact_text(text) != text

    def _is_local_path(self, text: str) -> bool:
        """Return whether `text` is an absolute path that was computed, and is not a literal in the project's source."""
        if not _ABSOLUTE_PATH.fullmatch(text):
            return False
        filenames = [_get_filename(name) for name in list(sys.modules) if self._is_project_module(name)]
        return not any(text in self._parse_file(filename).string_literals for filename in filenames if filename)

    def _encode_instance(self, instance: object) -> Any:
        instance_class = type(instance)
        attributes = _get_attributes(instance)
        if "__wrapped__" in attributes:  # such as a function under `functools.cache`
            return self.encode_value(attributes["__wrapped__"])
        if isinstance(instance, Grader):
            self._grader_packages.add(_get_package(instance_class.__module__))
        is_user_instance = self._is_project_module(instance_class.__module__)
        if not is_user_instance and not isinstance(instance, Grader | Record):
            # Of a library's object, such as a model client, only the model is stable.
            model_names = [attributes.get("model_name"), attributes.get("model")]
            return next((name for name in model_names if type(name) is str), None)

        if isinstance(instance, Record) and not is_user_instance:
            # Without defaults, so that a field that a later release adds changes no hash.
            fields = instance_class.model_fields  # type: ignore[attr-defined]
            attributes = {name: value for name, value in attributes.items() if value != fields[name].default}
        if isinstance(instance, Grader):
            attributes = _normalize_grader_attributes(instance, attributes, is_user_instance)
        encoded_class = self._encode_definition(instance_class)
        attributes = self._select_stable_attributes(instance_class, attributes)
        return [encoded_class, self._encode_attributes(attributes, is_user_instance)]

    def _select_stable_attributes(self, instance_class: type, attributes: dict[str, Any]) -> dict[str, Any]:
        """Drop what changes during a run or between runs, and the private attributes of built-in classes."""
        source_names: set[str] = set()
        unstable_names = self._find_unread_settings(instance_class)
        for base in instance_class.__mro__:
            for class_node in self._find_syntax_trees(base):
                source_names |= _find_attribute_names(class_node)
                unstable_names |= self._get_source_file(base).find_unstable_attributes(class_node)
        stable_attributes = {}
        for name, value in attributes.items():
            is_internal = name.startswith("_") and name not in source_names
            # A `cached_property` is an attribute only after its first use.
            is_cached = hasattr(inspect.getattr_static(instance_class, name, None), "attrname")
            if not (is_internal or is_cached or name in unstable_names):
                stable_attributes[name] = value
        return stable_attributes

    def _find_unread_settings(self, definition: type | FunctionType) -> set[str]:
        """Return the fields of a settings class that the code so far does not name, provided that it names one."""
        if not definition.__name__.endswith(_SETTINGS_CLASS_SUFFIXES):
            return set()
        if _GRADER_SETTINGS_NAME.search(definition.__name__) or "model_dump" in self._read_attribute_names:
            return set()
        field_names = {name for node in self._find_syntax_trees(definition) for name in find_field_names(node)}
        return field_names - self._read_attribute_names if field_names & self._read_attribute_names else set()

    def _encode_attributes(self, attributes: Mapping[str, Any], is_user_value: bool) -> dict[str, Any]:
        encoded_attributes = {}
        for name, value in attributes.items():
            is_environment_value = is_user_value and type(value) in (str, bool) and is_environment_name(name)
            is_connection_setting = not callable(value) and is_connection_name(name)
            is_cache = is_user_value and issubclass(type(value), dict) and is_cache_name(name)
            is_path_key = is_user_value and self._is_local_path(name)
            if not (is_environment_value or is_connection_setting or is_cache or is_path_key):
                encoded_attributes[name] = self.encode_value(value, is_user_value)
        return {name: value for name, value in encoded_attributes.items() if value is not None}

    def _encode_definition(self, definition: type | FunctionType) -> str | None:
        if definition not in self._definition_hashes:
            self._definition_hashes[definition] = None  # ends a recursive reference
            self._definition_hashes[definition] = self._hash_definition(definition)
        return self._definition_hashes[definition]

    def _hash_definition(self, definition: type | FunctionType) -> str | None:
        if isinstance(definition, FunctionType) and "__wrapped__" in vars(definition):
            return _hash_json(self.encode_value(vars(definition)["__wrapped__"]))
        nodes = self._find_syntax_trees(definition)
        if not nodes:
            return definition.__name__
        self._read_attribute_names.update(*map(_find_attribute_names, nodes))
        if unread_names := self._find_unread_settings(definition):
            nodes = [remove_fields(node, unread_names) for node in nodes]
        if isinstance(definition, FunctionType):
            parameters = definition.__code__.co_varnames[: definition.__code__.co_argcount]
            values = dict(zip(reversed(parameters), reversed(definition.__defaults__ or ()), strict=False))
            values = {name: value for name, value in values.items() if isinstance(value, str | Number)}
        else:
            values = {
                name: value for name, value in vars(definition).items() if not _is_proxy(value) and _is_constant(value)
            }
            values = self._select_stable_attributes(definition, values)
            values["__bases__"] = [base for base in definition.__bases__ if self._is_project_module(base.__module__)]
        expressions = self._find_global_expressions(definition, nodes)
        for node in [*nodes, *expressions]:
            values |= self._resolve_references(definition, node)
        trees = [encode_syntax(node) | {"name": None} for node in nodes] + encode_syntax(expressions)
        return _hash_json([trees, self._encode_attributes(dict(sorted(values.items())), is_user_value=True)])

    def _find_syntax_trees(self, definition: type | FunctionType) -> list[Definition]:
        """Return no tree for a definition that is not the project's, or whose source is unavailable."""
        if not self._is_project_module(definition.__module__):
            return []
        if isinstance(definition, FunctionType):
            code = definition.__code__
            return self._get_source_file(definition).find_definitions(code.co_name, code.co_firstlineno)
        first_line = vars(definition).get("__firstlineno__", 0)
        return self._get_source_file(definition).find_definitions(definition.__name__, first_line)

    def _get_source_file(self, definition: type | FunctionType) -> SourceFile:
        functions = _list_functions(definition)
        filename = functions[0].__code__.co_filename if functions else _get_filename(definition.__module__)
        return self._parse_file(filename or "")

    def _find_global_expressions(self, definition: type | FunctionType, nodes: list[Definition]) -> list[ast.expr]:
        """Return the expressions that compute the globals which `nodes` use from their own file, directly or not.

        They identify a value that cannot be encoded, such as a library's judge with its instructions.
        """
        source_file = self._get_source_file(definition)
        variables = _get_variables(definition.__module__)
        expressions_by_name: dict[str, list[ast.expr]] = {}
        pending_nodes: list[ast.AST] = list(nodes)
        while pending_nodes:
            for name, *_ in find_free_names(pending_nodes.pop(), is_ignored=is_ignored_syntax):
                if name not in expressions_by_name and not is_connection_name(name):
                    expressions = source_file.find_global_expressions(name)
                    expressions_by_name[name] = [item for item in expressions if self._is_opaque(item, variables)]
                    pending_nodes += expressions_by_name[name]
        return [expression for name in sorted(expressions_by_name) for expression in expressions_by_name[name]]

    def _is_opaque(self, expression: ast.expr, variables: Mapping[str, Any]) -> bool:
        """Return False for a literal, settings or a project class's instance. Only the parts that are read count."""
        match expression:
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)):
                callee = variables.get(name)
                if issubclass(type(callee), type) and self._is_project_module(callee.__module__):
                    return False
                return name not in ("dict", "SimpleNamespace") and not name.title().endswith(_SETTINGS_CLASS_SUFFIXES)
            case _:
                return not isinstance(expression, ast.Constant | ast.Dict | ast.List | ast.Tuple | ast.Set)

    def _resolve_references(self, definition: type | FunctionType, node: ast.AST) -> dict[str, Any]:
        """Return the values of the project's names that `node` refers to, except variables that are not stable."""
        functions = _list_functions(definition)
        module_variables = functions[0].__globals__ if functions else _get_variables(definition.__module__)
        closure_variables = {name: value for function in functions for name, value in _read_closure(function).items()}
        closure_variables |= dict.fromkeys(find_modified_variables(node))
        variables = ChainMap(self._import_local_names(node, module_variables), closure_variables, module_variables)
        references = {}
        for dotted_name in set(find_free_names(node, is_ignored=is_ignored_syntax)):
            name, value = self._resolve_name(dotted_name, variables)
            references[name] = value
        return references

    def _resolve_name(self, dotted_name: DottedName, variables: Mapping[str, Any]) -> tuple[str, Any]:
        """Follow attributes and keys, so that the agent's settings in a shared module or object do not count."""
        resolved_names: list[str] = []
        value = None
        for name in dotted_name:
            if resolved_names and name not in variables:
                break
            value = variables.get(name)
            resolved_names.append(name)
            if name.startswith("__") or _is_proxy(value):
                return name, None
            if self._is_unstable_global(name, value):
                return name, _list_registered_functions(value) or None
            variables = self._get_members(value)
        is_definition = isinstance(value, type | FunctionType)
        if is_definition and not self._is_project_module(value.__module__):
            value = None  # a library may rename what its public name refers to
        return "_".join(resolved_names), value

    def _get_members(self, value: object) -> Mapping[str, Any]:
        if isinstance(value, dict):
            return value
        module_name = value.__name__ if isinstance(value, ModuleType) else type(value).__module__
        is_namespace = type(value).__name__ in ("Namespace", "SimpleNamespace")
        return _get_attributes(value) if is_namespace or self._is_project_module(module_name) else {}

    def _is_unstable_global(self, name: str, value: object) -> bool:
        """Check every project module that has the variable, because any of them may modify it."""
        if value is None or callable(value) or isinstance(value, ModuleType):
            return False
        return any(
            name in self._find_unstable_globals(_get_filename(module_name) or "")
            for module_name in list(sys.modules)
            if _get_variables(module_name).get(name) is value and self._is_project_module(module_name)
        )

    def _import_local_names(self, node: ast.AST, module_variables: Mapping[str, Any]) -> dict[str, Any]:
        """Execute the imports of project modules inside `node`, which have not run before the first trial."""
        variables: dict[str, Any] = {}
        for statement in ast.walk(node):
            if not isinstance(statement, ast.Import | ast.ImportFrom):
                continue
            for alias in statement.names:
                with suppress(Exception):  # the grader reports the same error when it runs
                    variables |= self._import_alias(statement, alias, module_variables.get("__package__"))
        return variables

    def _import_alias(
        self, statement: ast.Import | ast.ImportFrom, alias: ast.alias, package: str | None
    ) -> dict[str, Any]:
        module_name = alias.name
        if isinstance(statement, ast.ImportFrom):
            module_name = resolve_name("." * statement.level + (statement.module or ""), package)
        top_level_name = _get_package(module_name)
        spec = find_spec(top_level_name)
        if spec is None:
            return {}
        directories = [f"{directory}{os.sep}" for directory in spec.submodule_search_locations or ()]
        location = next(iter(directories), spec.origin if spec.has_location else None)
        if not self._is_project_location(top_level_name, location):
            return {}
        module = import_module(module_name)
        if isinstance(statement, ast.Import):
            return {alias.asname: module} if alias.asname else {top_level_name: sys.modules[top_level_name]}
        value = vars(module)[alias.name] if alias.name in vars(module) else import_module(f".{alias.name}", module_name)
        return {alias.asname or alias.name: value}

    def _is_project_module(self, module_name: str | None) -> bool:
        module_name = module_name or ""
        namespace_directory = next(iter(_get_variables(module_name).get("__path__", ())), None)
        return self._is_project_location(_get_package(module_name), _get_filename(module_name) or namespace_directory)

    def _is_project_location(self, package: str, location: str | None) -> bool:
        """CI may install the project in site-packages, where it must have the same identity as in a checkout."""
        if package in _BUILT_IN_PACKAGES:
            return False
        if package in self._grader_packages or (location and is_project_file(location)):
            return True
        site_directories = [path for path in Path(location or "").parents if path.name.endswith("-packages")]
        return any(package in find_locally_installed_packages(directory) for directory in site_directories)


def _normalize_grader_attributes(grader: Grader, attributes: dict[str, Any], is_user_grader: bool) -> dict[str, Any]:
    attributes = attributes | {"provenance_version": grader.provenance_version}
    if not is_user_grader:  # the version is a hash of the whole description, with its connection settings
        del attributes["provenance_version"]
    if isinstance(grader, CompositeGrader):
        attributes["graders"] = [
            [member, weight, member.policy, member.role if "role" in member.config.model_fields_set else None]
            for member, weight in grader.graders
            if not member.is_advisory
        ]
    if any(base.__name__ == "StructuredOutputGrader" for base in type(grader).__mro__) and "model_path" in attributes:
        attributes["output_model"] = import_object(attributes.pop("model_path"))
    return attributes


def _find_attribute_names(node: ast.AST) -> set[str]:
    return {child.attr for child in ast.walk(node) if isinstance(child, ast.Attribute)}


def _is_proxy(value: object) -> bool:
    """Return whether `isinstance` would run code of `value`. A lazy proxy then loads its target, or raises."""
    return any("__class__" in vars(base) for base in type(value).__mro__[:-1])


def _is_constant(value: object) -> bool:
    return isinstance(value, str | Number | re.Pattern | list | tuple | set | frozenset | dict)


def _list_functions(definition: type | FunctionType) -> list[FunctionType]:
    """Return a function itself, or the methods that are written in a class's body."""
    if isinstance(definition, FunctionType):
        return [definition]
    functions = [inspect.unwrap(member) for member in vars(definition).values() if type(member) is FunctionType]
    prefix = f"{definition.__qualname__}."
    return [
        function
        for function in functions
        if inspect.isfunction(function) and function.__code__.co_qualname.startswith(prefix)
    ]


def _list_registered_functions(container: object) -> list[FunctionType]:
    """Return the functions in a list or dict that is modified, usually by a decorator that registers checks."""
    items = list(container.values()) if isinstance(container, dict) else container
    return [item for item in items if type(item) is FunctionType] if isinstance(items, list) else []


def _read_closure(function: FunctionType) -> dict[str, Any]:
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable is not assigned yet
            variables[name] = cell.cell_contents
    return variables


def _get_attributes(instance: object) -> dict[str, Any]:
    """Return the instance's attributes and slots, without calling a property or `__getattr__`."""
    try:
        attributes = dict(object.__getattribute__(instance, "__dict__"))
    except AttributeError:
        attributes = {}
    for name in getattr(type(instance), "__slots__", ()):
        if not name.startswith("__"):
            with suppress(AttributeError):
                attributes[name] = object.__getattribute__(instance, name)
    return attributes


def _get_variables(module_name: str) -> dict[str, Any]:
    module = sys.modules.get(module_name)
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}


def _get_filename(module_name: str) -> str | None:
    filename = _get_variables(module_name).get("__file__")
    return filename if isinstance(filename, str) else None


def _get_package(module_name: str) -> str:
    return module_name.partition(".")[0]


def _hash_json(value: Any) -> str:
    return compute_sha256(canonical_json(value))[:_HASH_LENGTH]
