"""Grades a transcript with a described grader."""

import asyncio

from tracelens import StepType, Task, ToolCall, Transcript, TranscriptStep
from tracelens.core.grader import run_grader
from tracelens.graders.registry import build_described_graders


def build_call(tool_name, result="ok", error=None, **arguments):
    return ToolCall(tool_name=tool_name, arguments=arguments, result=result, error=error)


def build_transcript(output="Done.", calls=None, **fields):
    """Return a transcript with one model call and `calls`, or with no step if `calls` is None."""
    transcript = Transcript(task_id="a", final_output=output, **fields)
    if calls is not None:
        transcript.add_step(TranscriptStep(step_type=StepType.LLM_CALL))
    for call in calls or ():
        tool_call = build_call(call) if isinstance(call, str) else call
        transcript.add_step(TranscriptStep(step_type=StepType.TOOL_CALL, tool_call=tool_call))
    return transcript


def grade_transcript(description, transcript, context=None, **task_fields):
    task = Task(**{"task_id": "a", "name": "a", "input_data": {"value": "A question"}} | task_fields)
    [grader] = build_described_graders(description, "graders[0]", context)
    grader.check_task(task)
    return asyncio.run(run_grader(grader, transcript, task))
