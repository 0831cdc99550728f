"""A project whose agent returns scripted results.

A task's script is a sequence with one entry for each run, repeated as needed. An entry is a score, or a character:

    1  passes               x  raises an agent error
    0  fails                i  raises an infrastructure error
    h  scores 0.5           g  returns an output that crashes the grader
"""

from dataclasses import dataclass

import pytest

from support.project import Project

SCRIPTED_AGENT = """
    import collections, json, pathlib
    from tracelens import AgentAdapter, CodeGrader

    OUTPUTS = {"1": 1.0, "0": 0.0, "h": 0.5, "g": "not a number"}

    class Agent(AgentAdapter):
        def __init__(self):
            self.scripts = json.loads(pathlib.Path("scripts.json").read_text())
            self.call_counts = collections.Counter()

        async def run(self, task):
            with open("calls.log", "a") as log:
                print(task.task_id, file=log)
            script = self.scripts[task.task_id]
            entry = script[self.call_counts[task.task_id] % len(script)]
            self.call_counts[task.task_id] += 1
            if entry == "i":
                raise ConnectionError("network unreachable")
            if entry == "x":
                raise ValueError("scripted agent error")
            transcript = self.start_transcript(task)
            transcript.final_output = OUTPUTS.get(entry, entry)
            return transcript

    class Grader(CodeGrader):
        def __init__(self):
            super().__init__("quality")

        def compute_metrics(self, transcript, task):
            return {"quality": float(transcript.final_output)}

        def determine_pass(self, metrics, task):
            return metrics["quality"] >= 0.5, metrics["quality"]
"""
SCRIPTED_CONFIG = """
    run:
      eval_set: tasks.json
      adapter: agent.Agent
      graders: [agent.Grader]
      num_runs: 5
      outputs: {results: results.json, trials: trials.json}
      baseline: {file: baselines.json}
"""


def build_scripts(task_count, script):
    """Return `script` for each of the tasks t0, t1, ..."""
    return {f"t{index}": script for index in range(task_count)}


@dataclass(frozen=True)
class GateRun:
    """The `gate` object of results.json, and the output of the command that wrote it."""

    gate: dict
    stdout: str
    stderr: str

    @property
    def blocking_task_ids(self):
        return {task["task_id"] for task in self.gate["tasks"] if task["blocking"]}


class ScriptedProject(Project):
    def write_scripts(self, scripts):
        """Write the agent, the config and one task for each key of `scripts`, and clear the call log."""
        self.write("agent.py", SCRIPTED_AGENT)
        self.write("tracelens.yaml", SCRIPTED_CONFIG)
        self.write("scripts.json", scripts)
        self.write("tasks.json", [{"task_id": task_id, "name": task_id, "input_data": {}} for task_id in scripts])
        self.clear_calls()

    def create_baseline(self, scripts, run_count=5):
        """Run `scripts`, save the results as baselines, and return the result of `baseline save`."""
        self.write_scripts(scripts)
        self.run_eval("--num-runs", run_count)
        return self.save_baseline()

    def run_gate(self, scripts, *arguments, expected_exit_code=0):
        """Run `scripts` against the saved baselines, check the exit code, and return the `GateRun`."""
        __tracebackhide__ = True
        self.write_scripts(scripts)
        result = self.run_eval("--baseline-check", *arguments, expected_exit_code=expected_exit_code)
        gate = self.read_json("results.json")["gate"]
        assert gate["exit_code"] == expected_exit_code
        return GateRun(gate, result.stdout, result.stderr)


@pytest.fixture
def scripted_project(tmp_path):
    """A `ScriptedProject` whose commands run in process. It has the same directory as `project`."""
    with ScriptedProject(tmp_path) as project:
        yield project
