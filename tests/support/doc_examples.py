"""Extracts the code blocks of the docs, and runs them in order, in one directory and one shell.

A block with a file name after its language is written to that file before the script runs.
"""

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from support.paths import REPOSITORY_ROOT

PAGE_PATHS = {path.stem: path for path in (REPOSITORY_ROOT / "README.md", *(REPOSITORY_ROOT / "docs").glob("*.md"))}

GATEWAY_PAGES = ("gateway", "costs", "traces", "evals", "prompts", "ledger", "onboarding", "deployment")
GATE_PAGES = ("ci", "baselines", "commands", "distributed", "debugging", "python")
# Their blocks are parts of a config or a module, which the test assembles.
FRAGMENT_PAGES = ("agents", "graders", "judges")
EVAL_SETS_PAGE = "eval-sets"
TESTED_PAGES = (
    *GATEWAY_PAGES,
    *GATE_PAGES,
    *FRAGMENT_PAGES,
    EVAL_SETS_PAGE,
    "conversations",
    "matrix",
    "metrics",
    "privacy",
)

CODE_BLOCK_PATTERN = re.compile(r"^```(\w+) ?(\S*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
SCRIPT_TIMEOUT_SECONDS = 240
# `tlane serve` never exits, so this wrapper stops it as soon as it listens.
SHELL_PRELUDE = """
set -euo pipefail
tlane() {
  [[ $1 == serve ]] || { command tlane "$@"; return; }
  coproc SERVER { exec tlane "$@" --port=0 --otlp-port=0; }
  local pid=$SERVER_PID line=""
  until [[ $line == Listening* ]]; do read -r line <&"${SERVER[0]}"; done
  kill "$pid"
  wait "$pid"
}
"""


class CodeBlock(NamedTuple):
    language: str
    file_name: str
    code: str


def read_code_blocks(page):
    return [CodeBlock(*groups) for groups in CODE_BLOCK_PATTERN.findall(PAGE_PATHS[page].read_text("utf-8"))]


def read_code(language, *pages):
    """Return the code of each block of `pages` that is in `language`."""
    return [block.code for page in pages for block in read_code_blocks(page) if block.language == language]


def build_page_script(page, project, python_prelude=""):
    """Write the files of `page` to `project`, and return a shell script that runs its other blocks.

    `python_prelude` precedes the code of each Python block.
    """
    commands = [f"echo '== {page}'\n"]
    for block in read_code_blocks(page):
        if block.file_name:
            project.write(block.file_name, block.code.encode())
        elif block.language == "sh":
            # test_ray.py covers the Ray executor. The `ray stop` of this example would stop that test's cluster.
            if "--executor ray" not in block.code:
                commands.append(block.code)
        elif block.language == "python":
            commands.append(f"python - <<'EXAMPLE'\n{python_prelude}{block.code}EXAMPLE\n")
        else:
            is_exempt = block.language == "text" or page in FRAGMENT_PAGES
            assert is_exempt, f"a {block.language} block in {page} requires a file name"
    return "".join(commands)


def run_script(script, project, env=None):
    """Run `script` in `project` with only PATH, HOME and `env` set, and return its combined stdout and stderr."""
    directory = project.directory
    script_path = directory.parent / f"{directory.name}.sh"
    script_path.write_text(SHELL_PRELUDE + script, "utf-8")
    search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    process = subprocess.run(
        ["bash", script_path],
        cwd=directory,
        env={"PATH": search_path, "HOME": str(directory)} | (env or {}),
        input="",
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        timeout=SCRIPT_TIMEOUT_SECONDS,
    )
    assert process.returncode == 0, process.stdout[-3000:]
    return process.stdout
