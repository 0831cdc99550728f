"""A password from the environment reaches no output of a run."""

ENV = {
    "DB_PASS": "first_<p&ss>'\"\\*1",
    "DSN": "host=db password=second-pass-2 user=app",
    "DATABASE_URL": "postgresql://db/app?password=third-pass-3",
}
AGENT = """
    import os

    def connect(_):
        raise RuntimeError([os.environ[name] for name in ("DB_PASS", "DSN", "DATABASE_URL")])
"""


def test_passwords_in_agent_error_are_redacted_from_all_outputs(scripted_project):
    project = scripted_project
    project.write_scripts({"a": "1"})
    project.write("database.py", AGENT)
    reports = ("--report", "report.md", "--html-report", "report.html")

    result = project.run_eval("--adapter", "database.connect", *reports, env=ENV)

    assert "password=[redacted] user=app" in project.read_text("trials.json")
    outputs = [project.read_text(name) for name in ("results.json", "trials.json", "report.md", "report.html")]
    for output in (result.output, *outputs):
        assert [text for text in ("p&ss", "p&amp;ss", "second-pass", "third-pass") if text in output] == []


def test_variable_whose_value_is_a_field_name_leaves_saved_files_readable(scripted_project):
    project = scripted_project
    project.write_scripts({"a": "1"})

    project.run_eval(env={"OUTPUT_KEY": "final_output", "SORT_KEY": "completed_at"})

    assert "[redacted]" not in project.read_text("trials.json") + project.read_text("results.json")
    project.run_tracelens("inspect", "trials.json")


def test_regrade_output_with_redacted_secret_is_unevaluable(project):
    project.write("tasks.jsonl", '{"task_id": "a", "input": "Hi"}')
    project.write("leaking.py", "import os\ndef answer(_): return os.environ['SERVICE_API_KEY']")
    project.write(
        "checks.py",
        """
        from tracelens import ContainsGrader

        class NoLeak(ContainsGrader):
            def __init__(self):
                super().__init__("no_leak", required=[], forbidden=["sk-"])
        """,
    )
    gate_flags = ("--graders", "checks.NoLeak", "--min-score", 1)
    run_flags = ("--eval-set", "tasks.jsonl", "--adapter", "leaking.answer", "--save-trials", "trials.json")
    env = {"SERVICE_API_KEY": "sk-1234567890abcdef"}
    project.run_tracelens("run", *run_flags, *gate_flags, env=env, expected_exit_code=1)

    result = project.run_tracelens("regrade", "trials.json", *gate_flags, expected_exit_code=2)

    assert "a secret was redacted from the saved output" in result.output
