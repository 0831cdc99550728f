"""Detects a Python project, its frameworks and its package manager."""

import os
import re
import shutil
import tomllib
from pathlib import Path
from typing import Any

from tracelane.onboarding.starter.project_type import ProjectSetup, find_package_manager, render_template
from tracelane.onboarding.starter.settings import CONFIG_PATH, TracingSettings
from tracelens.scaffold.requirement import PinnedRequirement, build_pinned_requirement
from tracelens.support.errors import InputError
from tracelens.support.files import read_text

_PYPROJECT_PATH = Path("pyproject.toml")
_REQUIREMENTS_PATH = Path("requirements.txt")
_PIPFILE_PATH = Path("Pipfile")
_MANAGERS_BY_LOCK_FILE = {"uv.lock": "uv", "poetry.lock": "poetry", "pdm.lock": "pdm", "Pipfile": "pipenv"}
# Other distributions that install the same import names as this one.
_CONFLICTING_PACKAGES = {"tracelane", "tracelens"}
# The model clients are not listed, because `auto_instrument` covers them.
_INSTRUMENTORS_BY_PACKAGE_PREFIX = {
    "autogen-agentchat": "autogen",
    "boto3": "bedrock",
    "crewai": "crewai",
    "google-cloud-aiplatform": "vertexai",
    "haystack-ai": "haystack",
    "langchain": "langchain",
    "langgraph": "langgraph",
    "llama-index": "llamaindex",
    "mcp": "mcp",
    "openai-agents": "openai_agents",
    "pinecone": "pinecone",
    "pydantic-ai": "pydantic_ai",
    "qdrant-client": "qdrant",
    "smolagents": "smolagents",
}


def detect_python_project(settings: TracingSettings) -> ProjectSetup | None:
    """Return the setup for the Python project in the working directory, or None if there is none."""
    if not any(path.is_file() for path in (_PYPROJECT_PATH, _REQUIREMENTS_PATH, _PIPFILE_PATH)):
        return None
    pyproject = _read_toml(_PYPROJECT_PATH)
    sdk_requirement = build_pinned_requirement("vendor", "sdk")
    packages = _read_dependency_names(pyproject)
    manager = _detect_package_manager(pyproject)
    bootstrap_source = render_template(
        "tracelane_init.py.jinja",
        settings=settings,
        config_filename=CONFIG_PATH.name,
        instrumentors=_select_instrumentors(packages),
    )
    return ProjectSetup(
        bootstrap_path=Path("tracelane_init.py"),
        bootstrap_source=bootstrap_source,
        usage_hint="make `import tracelane_init` the first import of your app",
        install_command=[*_build_install_command(manager), sdk_requirement.requirement],
        install_files=sdk_requirement.files,
        post_install_notice=_get_post_install_notice(manager, sdk_requirement),
        install_blocker=_describe_package_conflict(packages),
    )


def _select_instrumentors(packages: set[str]) -> list[str]:
    return [
        instrumentor
        for prefix, instrumentor in _INSTRUMENTORS_BY_PACKAGE_PREFIX.items()
        if any(package == prefix or package.startswith(f"{prefix}-") for package in packages)
    ]


def _describe_package_conflict(packages: set[str]) -> str | None:
    conflicts = " and ".join(sorted(packages & _CONFLICTING_PACKAGES))
    if not conflicts:
        return None
    return f"This project depends on {conflicts}, whose import name conflicts with traceward's. Uninstall that first"


def _get_post_install_notice(manager: str | None, sdk_requirement: PinnedRequirement) -> str | None:
    if manager is None:
        return f"pip does not record dependencies, so add this to your requirements: {sdk_requirement.requirement}"
    if manager == "poetry" and sdk_requirement.files:
        return "Poetry may have recorded the wheel's full path in pyproject.toml. Make it relative before you commit"
    return None


def _read_toml(path: Path) -> dict[str, Any]:
    """Return the content of `path`, which is empty if the file does not exist."""
    try:
        return tomllib.loads(read_text(path)) if path.is_file() else {}
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}. Fix it, and run this again.") from error


def _get_collection(document: Any, *keys: str) -> Any:
    """Return the table or array at the path `keys` in a TOML `document`, or an empty table if there is none."""
    value = document
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, dict | list) else {}


def _read_dependency_names(pyproject: dict[str, Any]) -> set[str]:
    """Return the normalized (PEP 503) names of the dependencies in pyproject.toml, Pipfile and requirements.txt."""
    requirements = list(_get_collection(pyproject, "project", "dependencies"))
    extras = _get_collection(pyproject, "project", "optional-dependencies")
    for extra in extras:
        requirements += _get_collection(extras, str(extra))
    requirements += _get_collection(pyproject, "tool", "poetry", "dependencies")
    requirements += _get_collection(_read_toml(_PIPFILE_PATH), "packages")
    if _REQUIREMENTS_PATH.is_file():
        requirements += read_text(_REQUIREMENTS_PATH).splitlines()
    matches = (re.match(r"\s*(\w[\w.-]*)", str(requirement)) for requirement in requirements)
    return {re.sub(r"[-_.]+", "-", match[1]).lower() for match in matches if match}


def _detect_package_manager(pyproject: dict[str, Any]) -> str | None:
    """Return the name of the project's package manager, or None for pip."""
    if not pyproject:
        # uv, Poetry and PDM would add the dependency to a project in a parent directory.
        return "pipenv" if _PIPFILE_PATH.is_file() else None
    for filename, manager in _MANAGERS_BY_LOCK_FILE.items():
        if Path(filename).is_file():
            return manager
    for manager in _MANAGERS_BY_LOCK_FILE.values():
        if manager in _get_collection(pyproject, "tool"):
            return manager
    return find_package_manager({"uv.lock": "uv"})


def _build_install_command(manager: str | None) -> list[str]:
    if manager:
        return [manager, "install" if manager == "pipenv" else "add"]
    virtual_environment = _find_virtual_environment()
    if virtual_environment is None:
        return ["python" if os.name == "nt" else "python3", "-m", "pip", "install"]
    scripts_directory = virtual_environment / ("Scripts" if os.name == "nt" else "bin")
    python = str(scripts_directory / "python")
    if not shutil.which("pip", path=scripts_directory) and shutil.which("uv"):
        # uv creates virtual environments without pip.
        return ["uv", "pip", "install", "--python", python]
    return [python, "-m", "pip", "install"]


def _find_virtual_environment() -> Path | None:
    """Return the project's virtual environment, or else the active one."""
    for directory in (".venv", "venv", os.environ.get("VIRTUAL_ENV")):
        if directory and Path(directory, "pyvenv.cfg").is_file():
            return Path(directory)
    return None
