"""The CI workflow of the starter project, for GitHub Actions or GitLab CI."""

import re
import shlex
import sysconfig
import textwrap
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Self

CI_SYSTEMS = ("github", "gitlab")
GITLAB_CONFIG_PATH = ".gitlab-ci.yml"
GITLAB_INCLUDE_PATH = "eval/gitlab-ci.yml"
_GITHUB_PATH = ".github/workflows/eval.yml"
_GITLAB_JOB = re.compile(rb"^agent-eval:", re.MULTILINE)
_SCRIPT_PLACEHOLDER = re.compile(r"^(?P<indent> *)@(?P<name>\w+\.sh)@\n", re.MULTILINE)


@dataclass(frozen=True)
class Workflow:
    ci_system: str
    path: str
    """Relative to the project directory."""

    @classmethod
    def locate(cls, ci_system: str, directory: Path) -> Self:
        """Return the workflow of `directory`. GitLab has one config file, which may belong to other jobs."""
        if ci_system == "github":
            return cls(ci_system, _GITHUB_PATH)
        config_path = directory / GITLAB_CONFIG_PATH
        is_config_taken = config_path.is_file() and not _GITLAB_JOB.search(config_path.read_bytes())
        return cls(ci_system, GITLAB_INCLUDE_PATH if is_config_taken else GITLAB_CONFIG_PATH)

    def render(self, requirement: str) -> str:
        """Return the file's text, which installs Traceward as `requirement`."""
        text = _SCRIPT_PLACEHOLDER.sub(
            lambda match: textwrap.indent(_read_template(match["name"]), match["indent"]),
            _read_template(f"{self.ci_system}.yml"),
        )
        text = text.replace("@PYTHON_VERSION@", sysconfig.get_python_version())
        return text.replace("@REQUIREMENT@", shlex.quote(requirement))


def _read_template(name: str) -> str:
    return (resources.files("tracelens.scaffold") / "templates" / name).read_text(encoding="utf-8")
