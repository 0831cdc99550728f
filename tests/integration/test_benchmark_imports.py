"""The benchmarks are neither type-checked nor run in CI, so check that the project's names in them still exist."""

import ast
import pkgutil

import pytest

from support.paths import REPOSITORY_ROOT

BENCHMARKS_DIRECTORY = REPOSITORY_ROOT / "benchmarks"
PROJECT_PACKAGES = ("tracelens", "tracelane", "support")


def find_benchmark_paths():
    paths = []
    for directory, subdirectory_names, file_names in BENCHMARKS_DIRECTORY.walk():
        # .peers contains virtual environments.
        subdirectory_names[:] = [name for name in subdirectory_names if not name.startswith(".")]
        paths += [directory / name for name in file_names if name.endswith(".py")]
    return sorted(paths)


def find_project_names(source):
    """Return the dotted names that `source` imports from `PROJECT_PACKAGES`, or reads as attributes of them."""
    names = set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names=aliases):
                names.update(alias.name for alias in aliases)
            case ast.ImportFrom(module=module, names=aliases):
                names.update(f"{module}.{alias.name}" for alias in aliases)
            case ast.Attribute(value=ast.Name(id=package), attr=attribute):
                names.add(f"{package}.{attribute}")
    return {name for name in names if name.partition(".")[0] in PROJECT_PACKAGES}


def is_resolvable(dotted_name):
    try:
        pkgutil.resolve_name(dotted_name)
    except ImportError, AttributeError:
        return False
    return True


def find_missing_names(source):
    return sorted(name for name in find_project_names(source) if not is_resolvable(name))


def test_benchmarks_reference_only_existing_names():
    paths = find_benchmark_paths()
    assert BENCHMARKS_DIRECTORY / "gateway/run.py" in paths
    missing_names = [f"{path}: {name}" for path in paths for name in find_missing_names(path.read_text())]
    assert missing_names == []


@pytest.mark.parametrize(
    ("source", "expected_name"),
    [
        ("import tracelane.absent", "tracelane.absent"),
        ("from tracelens.absent import Task", "tracelens.absent.Task"),
        ("def main():\n    from support.simulation import SuiteSpec, absent", "support.simulation.absent"),
        ("tracelens.absent()", "tracelens.absent"),
    ],
)
def test_find_missing_names_reports_absent_name(source, expected_name):
    assert find_missing_names(source) == [expected_name]
