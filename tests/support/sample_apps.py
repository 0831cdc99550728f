"""Sample applications for `tlane init` and `tlane migrate helicone`."""

import shutil
from functools import cache

import pytest

from support.mock_provider import build_completion
from support.paths import FIXTURES_DIRECTORY
from support.project import Project

SAMPLE_APPS_DIRECTORY = FIXTURES_DIRECTORY / "onboarding"
GATEWAY_ENDPOINT = "https://gateway.example"
HELICONE_ENV_FILE = """\
# Keys
OPENAI_API_KEY=app-provider-key
export HELICONE_API_KEY="old-helicone-key"
HELICONE_BASE_URL=https://oai.helicone.ai/v1
HELICONE_CACHE_ENABLED=true
"""
HELICONE_KEY_SOURCE = 'import os\nkey = os.getenv("HELICONE_API_KEY")\n'

_NPM_ENV = {"npm_config_audit": "false", "npm_config_fund": "false", "npm_config_prefer_offline": "true"}


def requires_node(test_function):
    """Add the `node` marker to `test_function`, and skip it if npm is not installed."""
    skip_without_npm = pytest.mark.skipif(not shutil.which("npm"), reason="needs Node.js")
    return pytest.mark.node(skip_without_npm(test_function))


def respond_by_protocol(request):
    """Return "Hi there" as an Anthropic message or an OpenAI chat completion, according to `request.path`."""
    if request.path.endswith("/messages"):
        content = [{"type": "text", "text": "Hi there"}]
        return 200, {"role": "assistant", "content": content, "usage": {"input_tokens": 1}}
    return 200, build_completion()


def run_migration(project, *arguments, endpoint=GATEWAY_ENDPOINT, **options):
    """Run `tlane migrate helicone` in `project`, and return its output."""
    return project.run_tlane("migrate", "helicone", "--endpoint", endpoint, *arguments, **options).output


def apply_migration(project, **options):
    return run_migration(project, "--apply", "--yes", **options)


def write_files(project, contents_by_name):
    for name, content in contents_by_name.items():
        project.write(name, content)


def snapshot_files(project):
    """Return the content of every file in `project`, by relative path."""
    paths = (path for path in project.directory.rglob("*") if path.is_file())
    return {path.relative_to(project.directory).as_posix(): path.read_bytes() for path in paths}


@cache
def install_node_project(session_directory):
    """Return a project in `session_directory` on which `tlane init` has run `npm install`, once per session."""
    project = Project(session_directory / "node", use_subprocess=True)
    project.write("package.json", (SAMPLE_APPS_DIRECTORY / "package.json").read_bytes())
    project.run_tlane("init", env=_NPM_ENV)
    return project


def link_node_packages(project, tmp_path_factory):
    """Give `project` the package.json and node_modules of `install_node_project`."""
    installed_project = install_node_project(tmp_path_factory.getbasetemp())
    project.write("package.json", installed_project.read_bytes("package.json"))
    (project.directory / "node_modules").symlink_to(installed_project.directory / "node_modules")
