"""Restores the interpreter state that the product changes, so that tests can share one process."""

import importlib
import linecache
import os
import re
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tracelens.support.redaction import get_registered_secrets, register_secret, reset_secrets

AMBIENT_VARIABLE_PATTERN = re.compile(r"_API_KEY$|_BASE_URL$|^AWS_|^OTEL_|^TRACELANE|^TRACELENS|^VIRTUAL_ENV$")

# Tests run in parallel, and idle BLAS threads would spin on another worker's core. NumPy reads this on import.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def pytest_configure():
    """Remove the machine's provider keys and endpoints, so that no test can call a real service."""
    for name in list(os.environ):
        if AMBIENT_VARIABLE_PATTERN.search(name):
            del os.environ[name]


@pytest.fixture(autouse=True)
def isolated_interpreter():
    with isolate_imports(), isolate_secrets():
        yield


def merge_environment(overrides):
    """Return a copy of `os.environ` with `overrides` applied. A value of None removes the variable."""
    merged = dict(os.environ) | (overrides or {})
    return {name: str(value) for name, value in merged.items() if value is not None}


@contextmanager
def isolate_environment(overrides):
    """Apply `overrides` to `os.environ`, and undo every change to it on exit."""
    original = dict(os.environ)
    _replace_environment(merge_environment(overrides))
    try:
        yield
    finally:
        _replace_environment(original)


def _replace_environment(variables):
    # Not `clear()`: a server thread may read the environment at any time.
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)


@contextmanager
def isolate_imports():
    """Restore `sys.path` on exit, and unload the modules that were imported from the entries added to it."""
    original_path = list(sys.path)
    original_module_names = set(sys.modules)
    try:
        yield
    finally:
        added_entries = set(sys.path) - set(original_path)
        if added_entries:
            _unload_modules(sys.modules.keys() - original_module_names, added_entries)
        sys.path[:] = original_path


def _unload_modules(module_names, path_entries):
    directories = {Path(entry) for entry in path_entries}
    top_level_names = {name for name in module_names if "." not in name and _get_import_roots(name) & directories}
    for name in module_names:
        if name.partition(".")[0] in top_level_names:
            del sys.modules[name]
    for entry in list(sys.path_importer_cache):
        if entry.startswith(tuple(path_entries)):
            del sys.path_importer_cache[entry]
    importlib.invalidate_caches()
    linecache.clearcache()


def _get_import_roots(module_name):
    """Return the directories that contain the top-level module or package `module_name`."""
    spec = getattr(sys.modules[module_name], "__spec__", None)
    if spec is None:
        return set()
    locations = spec.submodule_search_locations or [spec.origin]
    return {Path(location).parent for location in locations if location}


@contextmanager
def isolate_secrets():
    """Restore the redaction registry on exit. An in-process gateway keeps the secrets that it registered before."""
    original_secrets = get_registered_secrets()
    try:
        yield
    finally:
        reset_secrets()
        for secret in original_secrets:
            register_secret(secret)
