"""`tracelens import promptfoo`. The expected requests and verdicts are those of promptfoo 0.126 on the same configs."""

import pytest
import yaml

from support.eval_set_files import encode_workbook
from support.mock_provider import MockProvider, build_completion

ECHO_CONFIG = {"prompts": ["{{x}}"], "providers": ["openai:chat:gpt-4o-mini"]}
CONTAINS_A = {"type": "contains", "value": "a"}
JAVASCRIPT = {"type": "javascript", "value": "output.length < 9"}


@pytest.fixture
def model(project):
    """A model that repeats the last message, and passes everything as a judge."""

    def respond(request):
        is_judge = "response_format" in request.body
        text = '{"reason": "ok", "score": 1}' if is_judge else request.body["messages"][-1]["content"]
        return 200, build_completion(text)

    with MockProvider(respond) as provider:
        project.env |= {"OPENAI_BASE_URL": provider.url}
        yield provider


def import_config(project, config, *arguments, expected_exit_code=0):
    project.write("promptfooconfig.yaml", config)
    return project.run_tracelens("import", "promptfoo", *arguments, expected_exit_code=expected_exit_code)


def read_tasks(project, name="eval/tasks.yaml"):
    return yaml.safe_load(project.read_text(name))["tasks"]


def read_settings(project, name="tracelens.yaml"):
    return yaml.safe_load(project.read_text(name))["run"]


def run_imported_project(project):
    """Return whether each task passes, in the order of the eval set."""
    project.run_eval("--max-concurrency", "1")
    summaries = project.read_json("eval/results/results.json")["task_summaries"]
    pass_rates = {summary["task_id"]: summary["pass_rate"] for summary in summaries}
    return [pass_rates[task["task_id"]] == 1 for task in read_tasks(project)]


def list_prompts(model):
    return [request.body["messages"][-1]["content"] for request in model.requests]


ASSERTION_CASES = [
    ({"type": "equals", "value": "four"}, "four", "four "),
    ({"type": "equals", "value": {"a": [1]}}, '{"a": [1]}', '{"a": [2]}'),
    ({"type": "not-equals", "value": "no"}, "yes", "no"),
    ({"type": "contains", "value": 42}, "it is 42", "it is 4"),
    ({"type": "icontains", "value": "PARIS"}, "in paris", "in Rome"),
    ({"type": "not-icontains", "value": "sorry"}, "fine", "SORRY"),
    ({"type": "contains-all", "value": ["a", "b"]}, "b a", "a"),
    ({"type": "not-contains-all", "value": ["a", "b"]}, "a", "b a"),
    ({"type": "contains-any", "value": "q, z"}, "z", "a"),
    ({"type": "not-contains-any", "value": ["q", "z"]}, "a", "z"),
    ({"type": "starts-with", "value": "Yes"}, "Yes.", "yes"),
    ({"type": "regex", "value": r"^(?<year>\d{4})-"}, "2027-01", "27-01"),
    ({"type": "is-json"}, '{"a": 1}', '{"a": 1'),
    ({"type": "is-json", "value": {"type": "object", "required": ["a"]}}, '{"a": 1}', '{"b": 1}'),
    ({"type": "contains-json"}, 'Here: {"a": 1}.', "Here: a"),
    ({"type": "word-count", "value": {"min": 2, "max": 3}}, "a b c", "a b c d"),
    ({"type": "assert-set", "threshold": 0.5, "assert": [CONTAINS_A, {"type": "equals", "value": "b"}]}, "b", "c"),
]


def test_import_assertions_pass_and_fail_as_in_promptfoo(project, model):
    tests = [
        {"vars": {"x": output}, "assert": [assertion]} for assertion, *outputs in ASSERTION_CASES for output in outputs
    ]
    import_config(project, ECHO_CONFIG | {"tests": tests})
    assert run_imported_project(project) == [True, False] * len(ASSERTION_CASES)


def test_import_weights_and_threshold_decide_as_in_promptfoo(project, model):
    contains_b = {"type": "contains", "value": "b"}
    tests = [
        {"vars": {"x": "a"}, "assert": [contains_b | {"weight": 0}]},
        {"vars": {"x": "a"}, "threshold": 0.5, "assert": [contains_b]},
        {"vars": {"x": "a"}, "threshold": 0.5, "assert": [contains_b | {"weight": 2}]},
        {"vars": {"x": "b"}, "options": {"disableDefaultAsserts": True}, "assert": [contains_b]},
        {"vars": {"x": "b"}, "assert": [contains_b]},
    ]
    import_config(project, ECHO_CONFIG | {"defaultTest": {"assert": [CONTAINS_A]}, "tests": tests})
    assert run_imported_project(project) == [True, True, False, True, False]


def test_import_variables_reach_model_as_in_promptfoo(project, model):
    project.write("prompt.txt", "  P: {{ x }}\n\n")
    project.write("text.txt", "line one\n\n")
    project.write("data.yaml", "a: 1")
    config = """
        prompts: file://prompt.txt
        providers: [openai:gpt-4o-mini]
        defaultTest: {vars: {y: shared}, assert: [{$ref: '#/assertionTemplates/prefix'}]}
        assertionTemplates: {prefix: {type: starts-with, value: 'P:'}}
        tests:
          - vars: {x: [no, '1e3', '007']}
          - vars: {x: true}
          - vars: {}
          - vars: {x: file://text.txt}
          - vars: {x: file://data.yaml}
          - vars: {x: '{{y}} {{other}} & <'}
          - vars: {x: '{{ y | upper }}'}
    """
    import_config(project, config)

    assert all(run_imported_project(project))
    values = ["no", "1e3", "007", "true", "", "line one", '{"a":1}', "shared {{other}} & <", "SHARED"]
    assert list_prompts(model) == [f"P: {value}" for value in values]
    assert read_settings(project)["adapter"]["prompt"] == "P: {{ x }}"
    assert model.requests[0].body["temperature"] == 0


@pytest.mark.parametrize(
    ("prompt", "expected_messages"),
    [
        (
            '[{"role": "system", "content": "In {{x}}"}, {"role": "user", "content": "{{y.items.length}}"}]',
            ["In a", "2"],
        ),
        ('[{"role": "system", "content": "In {{x}}"}, {"role": "user", "content": "Hi {{x}}"}]', ["In a", "Hi a"]),
        ("{% for item in y.items %}{{ item | upper }} {% endfor %}{{x}}", ["B C a"]),
        ("{x} is {{x}}", ["{x} is a"]),
        ("{{ history | dump }}", ["first"]),
    ],
)
def test_import_prompt_sends_same_messages(project, model, prompt, expected_messages):
    variables = {"x": "a", "y": {"items": ["b", "c"]}, "history": [{"role": "user", "content": "first"}]}
    import_config(project, ECHO_CONFIG | {"prompts": [prompt], "tests": [{"vars": variables, "assert": [CONTAINS_A]}]})
    run_imported_project(project)
    assert [message["content"] for message in model.requests[0].body["messages"]] == expected_messages


@pytest.mark.parametrize("separator", [",", ";"])
def test_import_csv_columns_become_assertions_and_labels(project, model, separator):
    rows = [
        ["x", "__expected", "__expected2", "__description", "__metadata:tags[]", "__metric", "__prefix"],
        ["a b", "contains: a b", '"contains-any: <b>, b"', "Two words", '"one,two"', "Tone", ""],
        ["time: 12", "time: 12", "", "", "", "", ""],
        ["3.10", "equals: Say 3.10", "not-icontains:SAY", "", "", "", "Say "],
    ]
    project.write("tests/all.csv", "\n".join(map(separator.join, rows)))
    import_config(project, ECHO_CONFIG | {"tests": "file://tests/*.csv"})

    assert run_imported_project(project) == [True, True, False]
    assert list_prompts(model) == ["a b", "time: 12", "Say 3.10"]
    task = read_tasks(project)[0]
    assert (task["task_id"], task["tags"]) == ("two-words", ["one", "two"])
    assert [assertion["id"] for assertion in task["assertions"]] == ["Tone", "Tone-2"]


def test_import_scenarios_fill_assertions_and_withhold_unused_variables(project, model):
    config_rows = [{"vars": {"x": "hola", "answer": "hola"}}, {"vars": {"x": "salut", "answer": "bonjour"}}]
    scenario = {"config": config_rows, "tests": [{"assert": [{"type": "equals", "value": "{{answer}}"}]}]}
    import_config(project, ECHO_CONFIG | {"scenarios": [scenario]})

    assert run_imported_project(project) == [True, False]
    assert [task["input_data"] for task in read_tasks(project)] == [{"x": "hola"}, {"x": "salut"}]


def test_import_rubric_uses_grading_provider(project, model):
    default_test = {"options": {"provider": "openai:gpt-4.1"}, "assert": [{"type": "llm-rubric", "value": "is polite"}]}
    import_config(project, ECHO_CONFIG | {"defaultTest": default_test, "tests": [{"vars": {"x": "hello"}}]})

    assert run_imported_project(project) == [True]
    judge_request = model.requests[-1]
    assert judge_request.body["model"] == "gpt-4.1"
    assert b"is polite" in judge_request.raw_body


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"assert": [CONTAINS_A, JAVASCRIPT]}, "the assertion javascript"),
        ({"assert": [CONTAINS_A, {"type": "levenshtein", "value": "a", "threshold": 2}]}, "the assertion levenshtein"),
        ({"assert": [CONTAINS_A, {"type": "regex", "value": r"\p{L}"}]}, "the assertion regex"),
        ({"assert": [CONTAINS_A, CONTAINS_A | {"transform": "output.a"}]}, "the setting transform"),
        ({"assert": [CONTAINS_A], "options": {"transform": "output.a"}}, "the setting transform"),
        ({"assert": [CONTAINS_A, JAVASCRIPT], "threshold": 0.5}, "shares a threshold with javascript"),
        ({"assert": [CONTAINS_A, {"type": "equals", "value": "file://value.py"}]}, "the code in value.py"),
        ({"assert": [CONTAINS_A, {"type": "not-trajectory:tool-used", "value": {"pattern": "a*"}}]}, "no single tool"),
        ({"assert": [CONTAINS_A], "asserts": [CONTAINS_A]}, "the setting asserts"),
        ({"assert": [CONTAINS_A], "vars": {"x": "file://load.js"}}, "a test with the code in load.js"),
        ({"assert": [CONTAINS_A], "providerOutput": "a"}, "a test with the setting providerOutput"),
    ],
)
def test_import_unconvertible_part_is_listed_with_its_test(project, fields, expected_message):
    tests = [{"vars": {"x": "a"}, "assert": [CONTAINS_A]}, {"vars": {"x": "b"}} | fields]
    stderr = import_config(project, ECHO_CONFIG | {"tests": tests}, expected_exit_code=1).stderr
    [line] = [line for line in stderr.splitlines() if "not converted" in line]
    assert expected_message in line
    assert line.endswith("(in tests[1])")


def test_import_test_without_remaining_assertion_is_not_run(project, model):
    tests = [{"vars": {"x": "a"}, "assert": [CONTAINS_A]}, {"vars": {"x": "b"}, "assert": [JAVASCRIPT]}]
    import_config(project, ECHO_CONFIG | {"tests": tests}, expected_exit_code=1)

    assert run_imported_project(project) == [True]
    [task] = read_tasks(project, "eval/tasks_without_assertions.yaml")
    assert task["metadata"]["promptfoo"]["unconverted_assertions"] == [JAVASCRIPT]


def test_import_copies_no_secret(project):
    secret = "sk-1234567890abcdefghijklmnop"
    project.env["TOPIC"] = secret
    config = {
        "prompts": ["{{x}}"],
        "providers": [{"id": "groq:llama", "config": {"apiKey": secret, "headers": {"Authorization": secret}}}],
        "env": {"OPENAI_API_KEY": secret},
        "tests": [{"vars": {"x": "a"}, "assert": [CONTAINS_A]}, {"vars": {"x": "{{ env.TOPIC }}"}}],
    }
    result = import_config(project, config, "--output", "out", expected_exit_code=1)

    texts = [path.read_text() for path in (project.directory / "out").rglob("*") if path.is_file()]
    assert secret not in "".join([*texts, result.output])
    assert read_settings(project, "out/tracelens.yaml")["adapter"]["api_key_env"] == "GROQ_API_KEY"


def test_import_existing_files_are_replaced_only_with_force(project):
    config = ECHO_CONFIG | {"tests": [{"vars": {"x": "a"}, "assert": [CONTAINS_A]}]}
    project.write("tracelens.yaml", "edited")

    assert "--force" in import_config(project, config, expected_exit_code=2).stderr
    assert not project.exists("eval/tasks.yaml")

    import_config(project, config, "--force")
    assert project.read_text("tracelens.yaml.bak") == "edited"


@pytest.mark.parametrize(
    ("config", "expected_message"),
    [
        ("run: {}", "not a promptfoo config"),
        ("tests: file://missing.csv", "matches no file"),
        ("tests: [{vars: 3}]", "tests[0].vars: expected a mapping"),
        ("tests: [{assert: [{$ref: '#/nothing'}]}]", "points to nothing"),
        ("tests: [{$ref: '#/tests'}]", "contains itself"),
        ("tests: file://generate.py:create_tests", "the code in generate.py"),
        ({"tests": [{"vars": {name: list("abcdefghij") for name in "abcdefg"}}]}, "over 1,000,000 tests"),
    ],
)
def test_import_invalid_config_names_cause_and_writes_nothing(project, config, expected_message):
    assert expected_message in import_config(project, config, expected_exit_code=2).stderr
    assert not project.exists("tracelens.yaml")


PYTHON_PROVIDER = """
    import json

    from opentelemetry import trace

    def call_agent(prompt, options, context):
        for name in context["vars"]["x"].split():
            attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.call.arguments": json.dumps({"id": 7})}
            trace.get_tracer("agent").start_span(f"execute_tool {name}", attributes=attributes).end()
        return {"output": options["config"]["prefix"] + prompt, "error": "failed" if prompt == "error" else None}
"""
TRAJECTORY_CASES = [
    ({"type": "trajectory:tool-used", "value": ["a", "b"]}, "b c a", "a"),
    ({"type": "trajectory:tool-used", "value": {"name": "a", "min": 2, "max": 3}}, "a a", "a a a a"),
    ({"type": "not-trajectory:tool-used", "value": ["a", "b"]}, "c", "b"),
    ({"type": "trajectory:tool-args-match", "value": {"name": "a", "args": {"id": 7}, "mode": "exact"}}, "a", "b"),
    ({"type": "not-trajectory:tool-args-match", "value": {"name": "a", "args": {"id": 7}}}, "b", "a"),
    ({"type": "trajectory:tool-sequence", "value": {"steps": ["a", "b"]}}, "a c b", "b a"),
    ({"type": "trajectory:tool-sequence", "value": {"steps": ["a", "b"], "mode": "exact"}}, "a b", "a c b"),
    ({"type": "trajectory:step-count", "value": {"type": "tool", "max": 1}}, "a", "a a"),
    ({"type": "tool-call-f1", "value": "a, b"}, "b a a", "a b c"),
    ({"type": "starts-with", "value": "Re: "}, "a", "error"),
]


def test_import_python_provider_is_checked_by_trajectory_assertions(project):
    """These verdicts follow promptfoo's documentation."""
    project.write("my agent/provider.py", PYTHON_PROVIDER)
    provider = {"id": "file://my agent/provider.py:call_agent", "config": {"prefix": "Re: ", "api_key": "hunter2"}}
    tests = [{"vars": {"x": x}, "assert": [assertion]} for assertion, *inputs in TRAJECTORY_CASES for x in inputs]

    result = import_config(project, ECHO_CONFIG | {"providers": [provider], "tests": tests}, expected_exit_code=1)

    assert "api_key, which may be a secret" in result.stderr
    assert "hunter2" not in project.read_text("eval/promptfoo_provider.py")
    assert run_imported_project(project) == [True, False] * len(TRAJECTORY_CASES)


def test_import_http_provider_sends_its_body(project, model):
    project.env["AGENT_TOKEN"] = "token-1234"
    config = {
        "url": model.url,
        "headers": {"Content-Type": "application/json", "Authorization": "Bearer {{env.AGENT_TOKEN}}"},
        "body": {"messages": [{"content": "{{prompt}}"}], "order": "{{order | dump}}", "max_tokens": 5},
        "transformResponse": "json.choices[0].message.content",
    }
    tests = [{"vars": {"x": x, "order": {"id": 1}}, "assert": [{"type": "equals", "value": "a"}]} for x in "ab"]
    import_config(project, ECHO_CONFIG | {"providers": [{"id": "https", "config": config}], "tests": tests})

    assert run_imported_project(project) == [True, False]
    assert model.requests[0].body == {"messages": [{"content": "a"}], "order": {"id": 1}, "max_tokens": 5}
    assert model.requests[0].headers["Authorization"] == "Bearer token-1234"


@pytest.mark.parametrize("sheet", ["Limits", "2"])
def test_import_workbook_limits_fail_trials(project, model, sheet):
    header = ["x", "__expected", "__config:__expected:threshold"]
    rows = [header, ["a", "cost", 1], ["b", "cost", 1e-12], ["c", "latency", 60_000], ["d", "latency", 1e-6]]
    project.write("tests.xlsx", encode_workbook({"Notes": [["Written in March"]], "Limits": rows}))
    import_config(project, ECHO_CONFIG | {"tests": f"file://tests.xlsx#{sheet}"})

    assert run_imported_project(project) == [True, False, True, False]


def test_import_resolves_references_beside_schema_key(project):
    fields = {"$schema": "config-schema.json", "assertionTemplates": {"a": CONTAINS_A}}
    import_config(
        project,
        ECHO_CONFIG | fields | {"tests": [{"vars": {"x": "a"}, "assert": [{"$ref": "#/assertionTemplates/a"}]}]},
    )

    assert read_tasks(project)[0]["assertions"] == [{"type": "contains", "required": ["a"]}]


def test_import_prompt_variable_that_no_test_sets_is_listed(project):
    tests = [{"vars": {"X": "a"}, "assert": [CONTAINS_A]}]
    stderr = import_config(project, ECHO_CONFIG | {"tests": tests}, expected_exit_code=1).stderr

    assert "the variable x, which no test sets" in stderr
