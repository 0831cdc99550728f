"""A blocked run whose task ids, tags, outputs and errors contain markup and control sequences."""

import pytest

INJECTION_PAYLOAD = (
    "</pre></script><script>alert(1)</script><img src=x onerror=alert(2)> ]]> \x00\x1b[2J\x9b\u202e | `x` **b** "
    "[link](http://example.com) ![i](x) @octocat\n::error::boom\r::set-output name=a::b ##[group]x\n# Title\n```"
)
REPORT_ARGUMENTS = ("--report", "report.md", "--html-report", "report.html", "--junit", "junit.xml")
AGENT = f"""
    import os

    PAYLOAD = {INJECTION_PAYLOAD!r} + "\\ud800"

    def run_agent(input_data):
        if not os.environ.get("REGRESSED") or input_data["value"] == "pass":
            return "ok"
        if input_data["value"] == "raise":
            raise ValueError(PAYLOAD)
        return PAYLOAD
"""


def _build_task_row(task_id, behavior, tag):
    return {
        "task_id": task_id,
        "name": task_id,
        "input_data": {"value": behavior},
        "metadata": {"expected": "ok"},
        "tags": [tag],
    }


@pytest.fixture
def injection_run(scripted_project):
    """The `CommandResult` of the run, whose reports are in the directory of `project`."""
    scripted_project.write_scripts({})
    scripted_project.write("injecting.py", AGENT)
    tasks = [
        _build_task_row("::error::" + INJECTION_PAYLOAD, "return", INJECTION_PAYLOAD),
        _build_task_row("raises", "raise", "b"),
        _build_task_row("passes", "pass", "b"),
    ]
    scripted_project.write("tasks.json", tasks)
    arguments = ("--adapter", "injecting.run_agent", "--graders", "exact_match", *REPORT_ARGUMENTS)
    scripted_project.run_eval(*arguments)
    scripted_project.save_baseline()
    return scripted_project.run_eval(*arguments, "--baseline-check", env={"REGRESSED": "1"}, expected_exit_code=1)
