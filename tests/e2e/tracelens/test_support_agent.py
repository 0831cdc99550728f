"""docs/conversations.md, which ends with examples/support_agent."""

from support.doc_examples import build_page_script, read_code, run_script
from support.mock_provider import build_completion
from support.paths import REPOSITORY_ROOT
from support.project import Project

BREAK_REFUND_ARGUMENT = """
sed -i.bak 's/in dollars/in cents/' agent.py
python stand_in_provider.py tracelens run --config tracelens.yaml || echo "exit code $?"
tracelens inspect results/trials.json
"""


def test_support_agent_passes_and_then_blocks_when_tool_argument_breaks(tmp_path, provider):
    texts = iter(["Yes, please.", "[END]"])
    provider.respond = lambda request: (200, build_completion(next(texts)))
    project = Project(tmp_path / "project")
    example = Project(project.directory / "examples/support_agent")
    for path in (REPOSITORY_ROOT / "examples/support_agent").glob("*.*"):
        example.write(path.name, path.read_bytes())
    script = build_page_script("conversations", project) + BREAK_REFUND_ARGUMENT

    output = run_script(script, project, {"OPENAI_BASE_URL": provider.url})

    passing_output, _, blocked_output = output.partition("BLOCKED: 1 task regressed")
    assert "simulated user: Yes, please." in passing_output
    assert "PASSED: no regression confirmed in 3 tasks" in passing_output
    assert "3 tasks, 15 trials: pass rate 100%" in passing_output
    assert "exit code 1" in blocked_output
    assert read_code("text", "conversations")[-1] in blocked_output
