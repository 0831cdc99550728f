"""Conversion between objects and their import paths."""

import sys
from importlib import import_module
from typing import Any

from tracelens.support.errors import InputError, format_exception, suggest_closest


def import_object(path: str) -> Any:
    """Return the object at `package.module.Name` or `package.module:Name`. Raise `InputError` if there is none."""
    module_name, _, name = path.replace(":", ".").rpartition(".")
    if not module_name or not name or module_name.startswith(".") or "/" in path:
        raise InputError(f"{path!r} is not an import path. Write it as package.module.ClassName.")
    try:
        module = import_module(module_name)
    except (Exception, SystemExit) as error:
        is_missing = isinstance(error, ModuleNotFoundError) and module_name.startswith(error.name or "")
        hint = f" Modules are looked up in {sys.path[0]}; run.import_root changes that." if is_missing else ""
        raise InputError(f"Cannot import {path}: {format_exception(error)}.{hint}") from error
    if not hasattr(module, name):
        hint = suggest_closest(name, dir(module))
        raise InputError(f"Cannot import {path}: {module_name} has no {name!r}.{hint}")
    return getattr(module, name)


def get_class_path(definition: Any) -> str:
    """Return the import path of a class or a function."""
    return f"{definition.__module__}.{definition.__qualname__}"


def instantiate_if_class(target: Any, reference: object) -> Any:
    """Return an instance of `target` if it is a class, and otherwise `target`. Errors name `reference`."""
    if not isinstance(target, type):
        return target
    try:
        return target()
    except (Exception, SystemExit) as error:
        hint = " Classes are built without arguments." if "required" in str(error) else ""
        raise InputError(f"Cannot build {reference}: {format_exception(error).rstrip('.')}.{hint}") from error
