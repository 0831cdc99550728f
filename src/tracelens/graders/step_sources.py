"""Distinguishes an agent that made no call from one whose calls nothing recorded."""

from tracelens.core.grader import GraderConfig
from tracelens.core.outcome import Outcome
from tracelens.core.task import Task
from tracelens.core.transcript import ToolCall, Transcript
from tracelens.graders.base import RuleGrader

# Short, because a run's summary truncates a grader's error.
_FIX = "Instrument the agent with OpenTelemetry, use transcript.add_step(), or set allow_no_steps: true"
_NO_STEPS_MESSAGE = f"no model or tool call was recorded. {_FIX}"


class StepGrader(RuleGrader):
    """A grader of the agent's steps. It never passes a transcript that has none, unless `allow_no_steps` is set."""

    def __init__(self, grader_id: str, config: GraderConfig | None, allow_no_steps: bool) -> None:
        super().__init__(grader_id, config)
        self.allow_no_steps = allow_no_steps

    def is_output_check(self) -> bool:
        return False

    def require_evidence(self, transcript: Transcript, task: Task) -> None:
        if self._lacks_steps(transcript, task):
            raise ValueError(_NO_STEPS_MESSAGE)

    async def grade(self, transcript: Transcript, task: Task) -> Outcome:
        outcome = await super().grade(transcript, task)
        if not self._lacks_steps(transcript, task):
            return outcome
        # An adapter that records calls itself has none to record for an agent that stopped calling: that is a failure.
        if outcome.passed or transcript.relies_on_spans:
            raise ValueError(_NO_STEPS_MESSAGE)
        summary, separator, details = str(outcome.feedback).partition("\n")
        outcome.feedback = f"{summary} (no model or tool call was recorded){separator}{details}"
        return outcome

    def reads_agent_steps(self, task: Task) -> bool:
        """Return whether the result for `task` depends on the agent's model or tool calls."""
        return self.applies_to(task)

    def _lacks_steps(self, transcript: Transcript, task: Task) -> bool:
        return not self.allow_no_steps and not transcript.has_agent_steps and self.reads_agent_steps(task)


def require_token_counts(transcript: Transcript, allow_no_steps: bool) -> None:
    """Raise `ValueError` if `transcript.total_tokens` omits a model call, or nothing reported usage."""
    billable_steps = transcript.list_billable_steps()
    if not all(step.has_token_counts for step in billable_steps):
        raise ValueError(
            "a model call has no token counts. Set tokens_in and tokens_out on its step, "
            "or request usage, as with stream_options.include_usage"
        )
    if not billable_steps and not transcript.llm_calls_count and not allow_no_steps:
        raise ValueError(f"no token usage was recorded. {_FIX}")


def has_recorded_content(call: ToolCall) -> bool:
    """An instrumentor without content capture reports only a call's name."""
    return bool(call.arguments) or call.result is not None
