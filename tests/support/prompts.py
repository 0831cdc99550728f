"""Prompts, datasets and evals on a running gateway."""

import json

from support.mock_provider import STALL, build_completion

CONTAINS_YES = [{"kind": "contains", "value": "yes"}]
JUDGE = {"kind": "llm_judge", "rubric": {"source": "built_in", "name": "groundedness"}, "min_score": 0.7}

TOOL_CALL = {"id": "c1", "type": "function", "function": {"name": "find", "arguments": '{"order": 7}'}}
TOOL_SCHEMA = {"type": "object", "properties": {"order": {"type": "integer"}}}
TOOL_CONVERSATION = {
    "messages": [
        {"role": "user", "content": "Where is 7?"},
        {"role": "assistant", "content": None, "tool_calls": [TOOL_CALL]},
        {"role": "tool", "tool_call_id": "c1", "content": "shipped"},
    ],
    "tools": [{"type": "function", "function": {"name": "find", "parameters": TOOL_SCHEMA}}],
}


def respond_with_echo(request):
    """Respond with the content of the last message, with three exceptions.

    The message "fail 429" gives that HTTP status, the message "stall" gives no response, and the system prompt
    "always:TEXT" gives TEXT.
    """
    system_prompt = request.body["messages"][0]["content"]
    last_message = request.body["messages"][-1]["content"]
    if last_message.startswith("fail "):
        return int(last_message.removeprefix("fail ")), {"error": {"message": "scripted failure"}}
    if last_message == "stall":
        return STALL
    if system_prompt.startswith("always:"):
        return 200, build_completion(system_prompt.removeprefix("always:"))
    return 200, build_completion(last_message)


def is_judge_request(request):
    return "You grade" in request.body["messages"][0]["content"]


def build_cases(inputs):
    return [
        {"name": f"case {index}", "messages": [{"role": "user", "content": text}]} for index, text in enumerate(inputs)
    ]


class PromptClient:
    """The routes of one prompt. Evals and promotions apply to the version that was created last.

    The constructor sets the gateway's provider to `respond_with_echo`.
    """

    def __init__(self, gateway, name="support", key=None):
        self.gateway = gateway
        self.name = name
        self.key = key
        self.version_id = None
        self.suite_path = gateway.directory / "suite.json"
        gateway.provider.respond = respond_with_echo

    def request(self, method, path="", body=None):
        return self.gateway.request(method, f"/v1/prompts/{self.name}{path}", body, key=self.key)

    def create_version(self, content="Be brief.", **fields):
        response = self.request("POST", "/versions", {"content": content, "model_pin": "fast"} | fields)
        assert response.status == 201, response.body
        self.version_id = response.json["prompt_version_id"]
        return self.version_id

    def start_eval(self, *inputs, assertions=CONTAINS_YES, **fields):
        body = {
            "prompt_version_id": self.version_id,
            "cases": {"source": "inline", "items": build_cases(inputs)},
            "assertions": assertions,
            "threshold": 1,
        }
        return self.request("POST", "/evals", body | fields)

    def get_eval(self, run_id):
        return self.request("GET", f"/evals/{run_id}").json

    def wait_for_eval(self, run_id):
        return self.request("GET", f"/evals/{run_id}?wait=25").json

    def run_eval(self, *inputs, **fields):
        """Start an eval, and return the finished run."""
        response = self.start_eval(*inputs, **fields)
        assert response.status == 202, response.body
        return self.wait_for_eval(response.json["eval_run_id"])

    def run_eval_command(self, *arguments, inputs=("yes",), assertions=CONTAINS_YES, expected_exit_code=0):
        """Run `tlane eval run` with a suite file of `inputs` and `assertions`."""
        self.suite_path.write_text(json.dumps({"assertions": assertions, "cases": build_cases(inputs)}))
        command = ("eval", "run", "--prompt", self.name, "--suite-file", self.suite_path, *arguments)
        return self.gateway.run_tlane(*command, expected_exit_code=expected_exit_code)

    def promote(self, run=None, **fields):
        body = {"to_version_id": self.version_id, "eval_run_id": run["eval_run_id"] if run else None}
        return self.request("POST", "/promote", body | fields)

    def get_served_version(self, env="production"):
        """Return the number of the version that `env` serves, or None."""
        return self.request("GET", f"?env={env}").json.get("version_number")


def create_prompt(gateway, content="Be brief.", key=None):
    """Create version 1 of the prompt "support", and return its client."""
    prompt = PromptClient(gateway, key=key)
    prompt.create_version(content)
    return prompt


def create_dataset(gateway, *inputs, name="cases"):
    """Create a dataset with one snapshot of `inputs`, and return its id."""
    dataset_id = gateway.request("POST", "/v1/datasets", {"name": name}).json["dataset_id"]
    extend_dataset(gateway, dataset_id, *inputs)
    return dataset_id


def extend_dataset(gateway, dataset_id, *inputs):
    """Add a case for each of `inputs`, and freeze a new snapshot."""
    lines = "\n".join(json.dumps({"input": [{"role": "user", "content": text}]}) for text in inputs)
    assert gateway.request("POST", f"/v1/datasets/{dataset_id}/import", lines).json["rejected"] == []
    assert gateway.request("POST", f"/v1/datasets/{dataset_id}/snapshots").status == 201


def build_dataset_source(dataset_id):
    """Return the `cases` field of an eval request that runs on a dataset."""
    return {"source": "dataset", "dataset_id": dataset_id}
