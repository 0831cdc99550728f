"""Expands a config's `tests`, `scenarios` and `defaultTest` into cases, each with one value per variable."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tracelens.scaffold.promptfoo.csv_tests import read_csv_tests, read_workbook_tests
from tracelens.scaffold.promptfoo.nunjucks import dump_json, has_template_syntax, render_variable
from tracelens.scaffold.promptfoo.omissions import Omissions, UnsupportedError
from tracelens.scaffold.promptfoo.references import (
    as_list,
    find_files,
    is_file_reference,
    read_data_file,
    read_referenced_value,
    read_text_file,
    require_mapping,
)
from tracelens.support.errors import InputError

_MAX_CASES = 1_000_000
_MAX_VARIABLE_PASSES = 5
_MAX_VARIABLE_LENGTH = 2**24
_TEST_KEYS = ("description", "vars", "assert", "threshold", "options", "metadata")
_OPTION_KEYS = (
    *("prefix", "suffix", "provider", "rubricPrompt", "transform", "postprocess"),
    *("disableVarExpansion", "disableDefaultAsserts", "runSerially"),
)
# With one of these, the test would have another input or another output here than in promptfoo.
_BLOCKING_KEYS = ("provider", "providerOutput", "transformVars", "assertScoringFunction")


@dataclass(frozen=True)
class Case:
    location: str
    description: str = ""
    variables: dict[str, Any] = field(default_factory=dict)
    default_assertions: list[Any] = field(default_factory=list)
    assertions: list[Any] = field(default_factory=list)
    threshold: Any = None
    options: dict[str, Any] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)


class CaseReader:
    """Reads the cases of `config`, whose paths are relative to `directory`."""

    def __init__(self, config: dict[str, Any], directory: Path, omissions: Omissions) -> None:
        self._config = config
        self._directory = directory
        self._omissions = omissions
        self._case_count = 0
        default_test = read_referenced_value(config.get("defaultTest"), directory)
        self.default_test = self._normalize_test(default_test, "defaultTest", directory)

    def read_cases(self) -> list[Case]:
        tests = list(self._read_tests(self._config.get("tests"), "tests"))
        tests += self._read_scenario_tests()
        if not self._config.get("tests") and not self._config.get("scenarios"):
            tests = [("defaultTest", self._normalize_test({}, "defaultTest", self._directory))]
        cases: list[Case] = []
        for location, test in tests:
            with self._omissions.catch(location, prefix="a test with "):
                cases += list(self._expand_test(test, location))
        return cases

    def _read_tests(self, entries: Any, key: str) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield the location and the normalized fields of each test in `entries`, which are tests or paths."""
        for index, entry in enumerate(as_list(entries)):
            location = f"{key}[{index}]"
            if isinstance(entry, dict):
                entry = entry.get("path") or entry.get("$values") or entry.get("$expand") or entry
            with self._omissions.catch(location, prefix="tests from "):
                if not isinstance(entry, str):
                    yield location, self._normalize_test(entry, location, self._directory)
                    continue
                reference, sheet = entry.split("#", 1) if ".xlsx#" in entry.lower() else (entry, "1")
                for path in find_files(reference, self._directory):
                    with self._omissions.catch(location, prefix="tests from "):
                        yield from self._read_test_file(path, sheet)

    def _read_test_file(self, path: Path, sheet: str) -> Iterator[tuple[str, dict[str, Any]]]:
        if path.suffix.lower() in (".csv", ".tsv"):
            tests = list(read_csv_tests(path))
        elif path.suffix.lower() == ".xlsx":
            tests = list(read_workbook_tests(path, sheet))
        else:
            tests = [(f"{path.name}[{index}]", test) for index, test in enumerate(as_list(read_data_file(path)))]
        for location, test in tests:
            fields = require_mapping(test, location)
            if fields and not fields.keys() & {*_TEST_KEYS, *_BLOCKING_KEYS}:
                fields = {"vars": fields}
            with self._omissions.catch(location, prefix="a test with "):
                yield location, self._normalize_test(fields, location, path.parent)

    def _read_scenario_tests(self) -> Iterator[tuple[str, dict[str, Any]]]:
        for index, scenario in enumerate(self._read_scenarios()):
            key = f"scenarios[{index}]"
            fields = require_mapping(scenario, key)
            self._omissions.add_unknown_keys(fields, ("description", "config", "tests"), key)
            tests = list(self._read_tests(fields.get("tests") or [{}], f"{key}.tests"))
            for _, base_test in self._read_tests(fields.get("config") or [{}], f"{key}.config"):
                for location, test in tests:
                    yield location, _merge_tests(base_test, test) | {"assert": base_test["assert"] + test["assert"]}

    def _read_scenarios(self) -> Iterator[Any]:
        for entry in as_list(self._config.get("scenarios")):
            if not isinstance(entry, str):
                yield entry
                continue
            with self._omissions.catch("scenarios", prefix="tests from "):
                for path in find_files(entry, self._directory):
                    yield from as_list(read_data_file(path))

    def _normalize_test(self, test: Any, location: str, directory: Path) -> dict[str, Any]:
        """Return `test` with `vars`, `options` and `metadata` as mappings, and `assert` as a list."""
        fields = require_mapping(test, location)
        self._omissions.add_unknown_keys(fields, _TEST_KEYS + _BLOCKING_KEYS, location)
        options = require_mapping(fields.get("options"), f"{location}.options")
        self._omissions.add_unknown_keys(options, _OPTION_KEYS + _BLOCKING_KEYS, f"{location}.options")
        return fields | {
            "vars": _read_variable_files(fields.get("vars"), directory, f"{location}.vars"),
            "assert": as_list(fields.get("assert")),
            "options": options,
            "metadata": require_mapping(fields.get("metadata"), f"{location}.metadata"),
        }

    def _expand_test(self, local_test: dict[str, Any], location: str) -> Iterator[Case]:
        """Yield one case for each combination of the values of the test's variables."""
        test = _merge_tests(self.default_test, local_test)
        options = test["options"]
        for key in _BLOCKING_KEYS:
            if test.get(key) or (key != "provider" and options.get(key)):
                raise UnsupportedError(f"the setting {key}")
        should_expand = not options.get("disableVarExpansion")
        value_lists = [self._list_values(value, should_expand) for value in test["vars"].values()]
        self._case_count += math.prod(map(len, value_lists))
        if self._case_count > _MAX_CASES:
            raise InputError(f"{location}: the lists in vars expand to over {_MAX_CASES:,} tests, which is the limit.")
        for values in itertools.product(*value_lists):
            yield Case(
                location=location,
                description=str(local_test.get("description") or ""),
                variables=_compose_variables(dict(zip(test["vars"], values, strict=True)), location),
                default_assertions=[] if options.get("disableDefaultAsserts") else self.default_test["assert"],
                assertions=local_test["assert"],
                threshold=test.get("threshold"),
                options=options,
                metadata=test["metadata"],
            )

    def _list_values(self, value: Any, should_expand: bool) -> list[Any]:
        """Return the values of a variable: one, or several for a glob or a list that starts with a string."""
        if is_file_reference(value):
            return [_read_variable_value(path) for path in find_files(value, self._directory)]
        if should_expand and isinstance(value, list) and value and isinstance(value[0], str):
            return [item for entry in value for item in self._list_values(entry, should_expand=False)]
        return [value.removesuffix("\n") if isinstance(value, str) else value]


def _merge_tests(base_test: dict[str, Any], test: dict[str, Any]) -> dict[str, Any]:
    merged_mappings = {key: base_test[key] | test[key] for key in ("vars", "options", "metadata")}
    return base_test | test | merged_mappings


def _read_variable_files(value: Any, directory: Path, location: str) -> dict[str, Any]:
    """Return the mapping `value`, or the merged mappings of the files that it names."""
    if not isinstance(value, str | list):
        return require_mapping(value, location)
    variables: dict[str, Any] = {}
    for reference in as_list(value):
        if not isinstance(reference, str):
            raise InputError(f"{location}: expected a mapping or paths, found a list of {type(reference).__name__}.")
        for path in find_files(reference, directory):
            variables |= require_mapping(read_data_file(path), str(path))
    return variables


def _read_variable_value(path: Path) -> str:
    return dump_json(read_data_file(path)) if path.suffix.lower() in (".yaml", ".yml") else read_text_file(path)


def _compose_variables(variables: dict[str, Any], location: str) -> dict[str, Any]:
    """Fill each variable that references others, in place."""
    for _ in range(_MAX_VARIABLE_PASSES):
        names = [name for name, value in variables.items() if isinstance(value, str) and has_template_syntax(value)]
        for name in names:
            other_variables = {key: value for key, value in variables.items() if key != name}
            variables[name] = render_variable(variables[name], other_variables)
            if len(variables[name]) > _MAX_VARIABLE_LENGTH:
                raise InputError(f"{location}: the variable {name} expands to over 16 MiB, which is the limit.")
    return variables
