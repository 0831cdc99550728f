"""`tlane init`"""

import argparse
import shlex
import shutil
import subprocess
from pathlib import Path

from tracelane.client.api import DEFAULT_URL
from tracelane.onboarding.starter import git
from tracelane.onboarding.starter.env_file import ENV_PATH, append_lines, find_missing_lines
from tracelane.onboarding.starter.node_project import detect_node_project
from tracelane.onboarding.starter.project_type import ProjectSetup
from tracelane.onboarding.starter.python_project import detect_python_project
from tracelane.onboarding.starter.settings import CONFIG_PATH, TracingSettings, load_settings
from tracelane.onboarding.text_files import API_KEY_VARIABLE
from tracelens.cli.console import print_notice, print_stdout
from tracelens.support.errors import InputError
from tracelens.support.files import create_backup, ensure_writable, has_same_lines, write_atomically
from tracelens.support.formatting import escape_control_characters
from tracelens.support.validation import validate_model

_FLAG_BY_CONFIG_KEY = {"endpoint": "--endpoint", "serviceName": "--service-name", "sampleRate": "--sample-rate"}


def configure_parser(parser: argparse.ArgumentParser) -> None:
    defaults = TracingSettings()
    add_argument = parser.add_argument
    add_argument("--endpoint", metavar="URL", help=f"the URL to export spans to (default: {defaults.endpoint})")
    add_argument("--service-name", metavar="NAME", help=f"default: {defaults.service_name}")
    add_argument("--sample-rate", type=float, metavar="RATE", help="the fraction of traces to export (default: 1)")
    add_argument("--force", action="store_true", help="replace the config and the bootstrap, after a .bak backup")
    add_argument("--no-config", action="store_true", help=f"do not write {CONFIG_PATH}")
    add_argument("--no-env", action="store_true", help="do not modify .env and .gitignore")
    add_argument("--no-instrument", action="store_true", help="do not write the bootstrap file")
    add_argument("--no-install", action="store_true", help="do not install packages")
    parser.set_defaults(execute=initialize_tracing)


def initialize_tracing(arguments: argparse.Namespace) -> int:
    settings = _resolve_settings(arguments)
    needs_project = not (arguments.no_instrument and arguments.no_install)
    projects = _detect_projects(settings) if needs_project else []
    _write_project_files(arguments, settings, projects)
    if needs_project and not projects:
        print_notice(
            "no package.json, pyproject.toml, requirements.txt or Pipfile is here, so no bootstrap and no install"
        )
    exit_code = 0
    if not arguments.no_install:
        for project in projects:
            if not _install_packages(project):
                exit_code = 1

    key_location = "the environment" if arguments.no_env else ENV_PATH
    print_stdout(f"\nNext: set {API_KEY_VARIABLE} in {key_location}, to a key from `tlane key create --name my-app`.")
    for project in projects:
        if project.bootstrap_path.exists():
            print_stdout(f"Then {project.usage_hint}.")
    return exit_code


def _resolve_settings(arguments: argparse.Namespace) -> TracingSettings:
    """Return the settings that an earlier `init` saved, overridden by the flags."""
    sample_rate = arguments.sample_rate
    if sample_rate is not None and (sample_rate < 0 or sample_rate > 1):  # NaN is left for validation to reject
        sample_rate = min(max(sample_rate, 0.0), 1.0)
        print_notice(f"warning: --sample-rate is a fraction from 0 to 1, so {sample_rate:g} is used")
    flag_values = {"endpoint": arguments.endpoint, "serviceName": arguments.service_name, "sampleRate": sample_rate}
    values = _load_saved_settings(arguments).model_dump(by_alias=True)
    values |= {key: value for key, value in flag_values.items() if value is not None}
    return validate_model(TracingSettings, values, lambda location: _FLAG_BY_CONFIG_KEY[str(location[0])])


def _load_saved_settings(arguments: argparse.Namespace) -> TracingSettings:
    try:
        return load_settings()
    except InputError as error:
        if arguments.no_config:
            print_notice(f"warning: {CONFIG_PATH} is damaged, and a bootstrap reads it. {error}")
        elif not arguments.force:
            raise InputError(f"{error}\nFix it, or replace it with --force.") from error
        return TracingSettings()


def _detect_projects(settings: TracingSettings) -> list[ProjectSetup]:
    projects = (detect_python_project(settings), detect_node_project(settings))
    return [project for project in projects if project]


def _write_project_files(
    arguments: argparse.Namespace, settings: TracingSettings, projects: list[ProjectSetup]
) -> None:
    """Write the config and the bootstraps, and extend .env and .gitignore, after checking that all are writable."""
    files = {}
    if not arguments.no_config:
        files[CONFIG_PATH] = settings.serialize()
    if not arguments.no_instrument:
        files |= {project.bootstrap_path: project.bootstrap_source for project in projects}
    gateway_url = DEFAULT_URL if settings.endpoint == TracingSettings().endpoint else settings.endpoint
    missing_lines = {} if arguments.no_env else find_missing_lines(gateway_url)
    for path in (*files, *missing_lines):
        ensure_writable(path)

    for path, content in files.items():
        _write_generated_file(path, content, arguments.force)
    for path, lines in missing_lines.items():
        append_lines(path, lines)
        names = [line.partition("=")[0] for line in lines]
        print_stdout(f"added {', '.join(names)} to {path}")
    if not arguments.no_env and git.is_tracked(ENV_PATH.name):
        print_notice(
            f"warning: git already tracks {ENV_PATH}. Before you put a key in it, run: git rm --cached {ENV_PATH}"
        )


def _write_generated_file(path: Path, content: bytes, force: bool) -> None:
    if path.exists():
        if has_same_lines(path.read_bytes(), content):
            return
        if not force:
            print_notice(f"kept {path}, which differs from what would be written; --force replaces it")
            return
        backup_path = create_backup(path)
        print_notice(f"kept the old {path} as {backup_path}")
    write_atomically(path, content)
    print_stdout(f"wrote {path}")


def _install_packages(project: ProjectSetup) -> bool:
    """Run the install command of `project`, and return whether it succeeded or was not needed."""
    if not project.install_command:
        return True
    for name, content in project.install_files.items():
        write_atomically(Path(name), content)
        print_stdout(f"wrote {name}; commit it, since the project installs from it")
        if git.is_ignored(name):
            print_notice(f"warning: git ignores {name}. To commit it, run: git add --force {name}")
    error_message = project.install_blocker or _run_install_command(project.install_command)
    if error_message:
        command = _format_shell_command(project.install_command)
        print_notice(f"error: {error_message}. The files are kept. To finish, run: {command}")
        return False
    if project.post_install_notice:
        print_notice(project.post_install_notice)
    return True


def _run_install_command(command: list[str]) -> str | None:
    """Run `command`. Return an error message, or None if it succeeds."""
    program, *program_arguments = command
    executable_path = shutil.which(program)
    if not executable_path:
        return f"{program} was not found"
    print_stdout(f"running {_format_shell_command(command)}")
    exit_code = subprocess.run([executable_path, *program_arguments]).returncode
    return f"The install failed, with exit code {exit_code}" if exit_code else None


def _format_shell_command(command: list[str]) -> str:
    return escape_control_characters(shlex.join(command))
