"""Detects a Node.js project, its frameworks and its package manager."""

import re
from pathlib import Path

from pydantic import ConfigDict, Field

from tracelane.onboarding.starter.project_type import ProjectSetup, find_package_manager, render_template
from tracelane.onboarding.starter.settings import CONFIG_PATH, TracingSettings
from tracelens.core.record import Record
from tracelens.support.json_reader import read_json
from tracelens.support.validation import validate_model

_PACKAGE_JSON_PATH = Path("package.json")
_MANAGERS_BY_LOCK_FILE = {
    "pnpm-lock.yaml": "pnpm",
    "bun.lock": "bun",
    "bun.lockb": "bun",
    "yarn.lock": "yarn",
    "package-lock.json": "npm",
}
# Each package accepts only some versions of @opentelemetry/api, so their latest versions may conflict.
_OPENTELEMETRY_PACKAGES = (
    "@opentelemetry/api@1.10",
    "@opentelemetry/context-async-hooks@3",
    "@opentelemetry/core@3",
    "@opentelemetry/exporter-trace-otlp-proto@0.303",
    "@opentelemetry/resources@3",
    "@opentelemetry/sdk-trace@3",
)
_INSTRUMENTORS_BY_PACKAGE = {
    "openai": "openai",
    "@anthropic-ai/sdk": "anthropic",
    "@anthropic-ai/claude-agent-sdk": "claude-agent-sdk",
    "@aws-sdk/client-bedrock-runtime": "bedrock",
    "@langchain/core": "langchain",
    "@openai/agents": "openai-agents",
}
_MIN_AI_SDK_VERSION_WITH_REGISTRY = 7


class _PackageJson(Record):
    model_config = ConfigDict(extra="ignore")

    dependencies: dict[str, str] = Field(default_factory=dict)
    dev_dependencies: dict[str, str] = Field(default_factory=dict, alias="devDependencies")
    package_manager: str = Field(default="", alias="packageManager")


def detect_node_project(settings: TracingSettings) -> ProjectSetup | None:
    """Return the setup for the Node.js project in the working directory, or None if there is no package.json."""
    if not _PACKAGE_JSON_PATH.is_file():
        return None
    document = read_json(_PACKAGE_JSON_PATH, reject_duplicate_keys=False)
    package_json = validate_model(_PackageJson, document, str(_PACKAGE_JSON_PATH))
    # devDependencies are not instrumented: the bootstrap imports each instrumented package, also in production.
    dependencies = package_json.dependencies
    is_typescript = Path("tsconfig.json").is_file()
    bootstrap_source = render_template(
        "tracelane.js.jinja",
        settings=settings,
        config_filename=CONFIG_PATH.name,
        dependencies=dependencies,
        is_typescript=is_typescript,
        has_ai_registry=_has_ai_registry(dependencies),
    )
    install_command = _build_install_command(package_json, _list_required_packages(dependencies, is_typescript))
    if is_typescript:
        usage_hint = 'make `import "./tracelane.js"` the first import of your app'
        return ProjectSetup(Path("tracelane.ts"), bootstrap_source, usage_hint, install_command)
    usage_hint = "start your app with `node --import ./tracelane.mjs`"
    return ProjectSetup(Path("tracelane.mjs"), bootstrap_source, usage_hint, install_command)


def _has_ai_registry(dependencies: dict[str, str]) -> bool:
    """Return whether the project's `ai` package has `registerTelemetry`. A tag such as `latest` is assumed to."""
    major_version = re.search(r"\d{1,9}", dependencies.get("ai", "0"))
    return not major_version or int(major_version[0]) >= _MIN_AI_SDK_VERSION_WITH_REGISTRY


def _list_required_packages(dependencies: dict[str, str], is_typescript: bool) -> list[str]:
    packages = list(_OPENTELEMETRY_PACKAGES)
    for package, instrumentor in _INSTRUMENTORS_BY_PACKAGE.items():
        if package in dependencies:
            packages.append(f"@arizeai/openinference-instrumentation-{instrumentor}")
    if _has_ai_registry(dependencies):
        packages.append("@ai-sdk/otel")
    if is_typescript:
        packages.append("@types/node")
    return packages


def _build_install_command(package_json: _PackageJson, packages: list[str]) -> list[str]:
    """Return the command that adds the undeclared `packages`, so that declared versions do not change."""
    declared_names = package_json.dependencies.keys() | package_json.dev_dependencies.keys()
    missing_packages = [package for package in packages if re.sub(r"@[\d.]+$", "", package) not in declared_names]
    if not missing_packages:
        return []
    manager = package_json.package_manager.partition("@")[0]
    if manager not in _MANAGERS_BY_LOCK_FILE.values():
        manager = find_package_manager(_MANAGERS_BY_LOCK_FILE) or "npm"
    if manager == "pnpm" and Path("pnpm-workspace.yaml").is_file():
        return ["pnpm", "add", "--workspace-root", *missing_packages]
    return [manager, "install" if manager == "npm" else "add", *missing_packages]
