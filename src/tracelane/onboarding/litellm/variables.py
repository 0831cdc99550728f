"""Resolves `os.environ/NAME` references, and generates variable names for API keys that are inline in the config."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tracelane.onboarding.litellm.config_reader import ConfigNode
from tracelens.support.redaction import register_probable_secret
from tracelens.support.secret_detection import is_secret_name

_REFERENCE_PREFIX = "os.environ/"
_VARIABLE_NAME_PATTERN = re.compile(r"[A-Z_][A-Z0-9_]{0,63}")
_MAX_NAME_PREFIX_LENGTH = 44


class UntranslatableError(Exception):
    """A setting has no equivalent in the gateway. The message gives the reason, and never quotes the value."""


def parse_variable_reference(node: ConfigNode) -> str | None:
    """Return NAME if the value of `node` is `os.environ/NAME`."""
    if isinstance(node.value, str) and node.value.startswith(_REFERENCE_PREFIX):
        return node.value.removeprefix(_REFERENCE_PREFIX).strip()
    return None


class VariableResolver:
    def __init__(self, environment_section: ConfigNode) -> None:
        self.notes: list[str] = []
        """Messages for the user about the translated settings."""
        self._environment_section = environment_section
        self._generated_names_by_value: dict[str, str] = {}

    @contextmanager
    def roll_back_if_untranslatable(self) -> Iterator[None]:
        """Discard the names and notes that the block adds if it raises `UntranslatableError`."""
        saved_names = dict(self._generated_names_by_value)
        saved_notes = list(self.notes)
        try:
            yield
        except UntranslatableError:
            self._generated_names_by_value = saved_names
            self.notes = saved_notes
            raise

    def resolve_value(self, node: ConfigNode) -> Any:
        """Consume `node`, and resolve a reference now: for settings that the gateway cannot read from a variable."""
        raw_value = node.consume_value()
        name = parse_variable_reference(node)
        if not name:
            return raw_value
        if is_secret_name(name):
            raise UntranslatableError(f"{node.key_path} is in {name}, which may contain a secret")
        value = self._environment_section[name].value or os.environ.get(name)
        if value is None:
            raise UntranslatableError(f"{node.key_path} is in {name}, which is not set. Set it, and import again")
        self.notes.append(f"{node.location} was set to the current value of {name}")
        return value

    def resolve_string(self, node: ConfigNode) -> str:
        raw_value = node.consume_string()
        return str(self.resolve_value(node)) if parse_variable_reference(node) else raw_value

    def resolve_variable_name(self, node: ConfigNode, model_name: str) -> str:
        """Return the variable that `node` references, or else a generated one. Equal values share a variable."""
        value = node.consume_string()
        referenced_name = parse_variable_reference(node)
        if not referenced_name:
            register_probable_secret(value)
        elif _VARIABLE_NAME_PATTERN.fullmatch(referenced_name):
            return referenced_name
        if value not in self._generated_names_by_value:
            name = self._generate_name(node, model_name)
            self._generated_names_by_value[value] = name
            self.notes.append(
                f"set {name} where the gateway runs, to the value of {node.location}, which was not copied"
            )
        return self._generated_names_by_value[value]

    def _generate_name(self, node: ConfigNode, model_name: str) -> str:
        # Never the provider's default variable, whose API key may not be intended for this deployment's URL.
        prefix = "_".join(["LITELLM", *re.findall("[A-Z0-9]+", model_name.upper())])[:_MAX_NAME_PREFIX_LENGTH]
        setting_name = node.key_path.rpartition(".")[2].upper()
        base_name = f"{prefix}_{setting_name}"
        name = base_name
        suffix = 1
        while name in self._generated_names_by_value.values():
            suffix += 1
            name = f"{base_name}_{suffix}"
        return name
