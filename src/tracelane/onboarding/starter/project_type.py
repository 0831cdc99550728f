"""The setup steps for one type of project, and the helpers that the Python and Node.js detectors share."""

from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, StrictUndefined


@dataclass(frozen=True)
class ProjectSetup:
    bootstrap_path: Path
    bootstrap_source: bytes
    usage_hint: str
    """How to load the bootstrap module, as a clause of a sentence."""
    install_command: list[str]
    """Empty if every dependency is already declared."""
    install_files: dict[str, bytes] = field(default_factory=dict)
    """Files that `install_command` needs, by relative path."""
    post_install_notice: str | None = None
    install_blocker: str | None = None
    """The reason why `install_command` must not be run."""


def render_template(template_name: str, **variables: object) -> bytes:
    environment = Environment(
        undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True
    )
    environment.filters["python_literal"] = ascii
    template_text = (files(__package__) / "templates" / template_name).read_text("utf-8")
    return environment.from_string(template_text).render(variables).encode()


def find_package_manager(managers_by_lock_file: dict[str, str]) -> str | None:
    """Return the manager of the nearest lock file. A workspace has it in a parent, up to the repository root."""
    for directory in (Path.cwd(), *Path.cwd().parents):
        for filename, manager in managers_by_lock_file.items():
            if (directory / filename).is_file():
                return manager
        if (directory / ".git").exists():
            break
    return None
