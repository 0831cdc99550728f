"""A project with the tasks a to f, whose agent executes injected code in one of them."""

import pytest

from support.project import Project

AGENT = """
    import ast, asyncio, inspect, os, shutil, signal, subprocess, sys, threading, time
    from tracelens import AgentAdapter, TranscriptStep

    class Agent(AgentAdapter):
        def __init__(self):
            self.unpicklable_lock = threading.Lock()

        async def run(self, task):
            import helper  # a module that is first loaded during a trial
            transcript = self.start_transcript(task)
            transcript.add_step(TranscriptStep(step_type="internal", content="started"))
            with open("calls.log", "a") as log:
                print(task.task_id, file=log)
            if task.task_id == os.environ.get("FAULT_TASK_ID"):
                code = compile(os.environ["FAULT_CODE"], "<fault>", "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
                try:
                    result = eval(code, globals(), {"transcript": transcript})
                    if inspect.iscoroutine(result):
                        await result
                except BaseException:
                    if "SUPPRESS_FAULT" in os.environ:
                        return transcript
                    raise
            transcript.final_output = "ok"
            return transcript
"""
CONFIG = """
    run:
      eval_set: tasks.csv
      adapter: agent.Agent
      graders: [tracelens.ExactMatchGrader]
      max_concurrency: 1
      checkpoint: checkpoint.jsonl
      outputs: {results: results.json, trials: trials.json}
"""

AWAIT_FOREVER = "await asyncio.sleep(600)"
BLOCK_FOREVER = "time.sleep(600)"


def build_fault_env(task_id, code, *, suppress_exceptions=False):
    """Return the environment in which the agent executes `code` during `task_id`.

    With `suppress_exceptions`, the agent catches any `BaseException` from `code`, and returns no output.
    """
    env = {"FAULT_TASK_ID": task_id, "FAULT_CODE": code}
    if suppress_exceptions:
        env["SUPPRESS_FAULT"] = "1"
    return env


@pytest.fixture
def faulty_project(tmp_path):
    """The project, with commands that run in process. It has the same directory as `subprocess_project`."""
    with Project(tmp_path) as project:
        project.write("agent.py", AGENT)
        project.write("helper.py", "")
        project.write("tasks.csv", "task_id,input,expected\n" + "".join(f"{task_id},x,ok\n" for task_id in "abcdef"))
        project.write("tracelens.yaml", CONFIG)
        yield project
