"""The hooks of span capture exist only during agent calls. Tests run as scripts, to isolate the global provider."""

import sys
import textwrap

import pytest

PRELUDE = """
import asyncio
from concurrent.futures import ThreadPoolExecutor
from opentelemetry.sdk.trace import Span, TracerProvider
from tracelens import EvalSet, EvaluationRunner, SimpleAdapter, Task

TASK_IDS = ["a", "b", "c"]
ORIGINAL_METHODS = (ThreadPoolExecutor.submit, Span.start)
private_tracer = TracerProvider().get_tracer("agent")

def call_tool(name, tracer=private_tracer):
    tracer.start_span(name, attributes={"openinference.span.kind": "TOOL"}).end()

def run_trials(agent):
    tasks = [Task(task_id=task_id, name=task_id, input_data={"id": task_id}) for task_id in TASK_IDS]
    return EvaluationRunner(SimpleAdapter(agent), []).run(EvalSet(name="tasks", tasks=tasks))

def assert_each_trial_has_its_tool_call(batch):
    actual = {trial.task_id: [call.tool_name for call in trial.transcript.tool_calls] for trial in batch.trials}
    assert actual == {task_id: [task_id] for task_id in TASK_IDS}, actual

def assert_hooks_removed():
    assert (ThreadPoolExecutor.submit, Span.start) == ORIGINAL_METHODS
"""


@pytest.fixture
def run_script(subprocess_project):
    def run(source):
        subprocess_project.write("script.py", PRELUDE + textwrap.dedent(source))
        subprocess_project.run_command(sys.executable, "script.py")

    return run


def test_hooks_shared_pool_thread_assigns_spans_by_trial_and_removes_hooks(run_script):
    run_script("""
        pool = ThreadPoolExecutor(1)
        pool.submit(call_tool, "before the run").result()

        def run_agent(input_data):
            pool.submit(call_tool, input_data["id"]).result()

        for _ in range(2):
            assert_each_trial_has_its_tool_call(asyncio.run(run_trials(run_agent)))
            assert_hooks_removed()
    """)


def test_hooks_provider_created_during_trial_is_captured(run_script):
    run_script("""
        async def run_agent(input_data):
            call_tool(input_data["id"], TracerProvider().get_tracer("agent"))

        assert_each_trial_has_its_tool_call(asyncio.run(run_trials(run_agent)))
    """)


def test_hooks_cancelled_run_removes_hooks(run_script):
    run_script("""
        async def main():
            has_started = asyncio.Event()

            async def run_agent(input_data):
                has_started.set()
                await asyncio.Event().wait()

            run = asyncio.create_task(run_trials(run_agent))
            await has_started.wait()
            assert ThreadPoolExecutor.submit not in ORIGINAL_METHODS
            run.cancel()
            await asyncio.wait([run])
            assert_hooks_removed()

        asyncio.run(main())
    """)


def test_hooks_later_patch_by_another_library_is_preserved(run_script):
    run_script("""
        replaced_methods = []

        def patched_submit(*args):
            return replaced_methods[0](*args)

        async def run_agent(input_data):
            if not replaced_methods:
                replaced_methods.append(ThreadPoolExecutor.submit)
                ThreadPoolExecutor.submit = patched_submit
            await asyncio.get_running_loop().run_in_executor(None, call_tool, input_data["id"])

        assert_each_trial_has_its_tool_call(asyncio.run(run_trials(run_agent)))
        assert ThreadPoolExecutor.submit is patched_submit

        ThreadPoolExecutor.submit = replaced_methods[0]
        assert_each_trial_has_its_tool_call(asyncio.run(run_trials(run_agent)))
        assert_hooks_removed()
    """)
