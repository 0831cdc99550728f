"""The graders that apply another to one turn of a conversation, or to the text of all turns."""

from tracelens.core.expected_columns import get_retrieval_context
from tracelens.core.grader import Grader
from tracelens.core.outcome import Outcome
from tracelens.core.task import Task
from tracelens.core.transcript import StepType, Transcript, TranscriptStep
from tracelens.graders.wrapper import GraderWrapper
from tracelens.support.errors import InputError
from tracelens.support.formatting import format_value


class TurnGrader(GraderWrapper):
    """Applies `grader` to one turn of a conversation. A turn that the agent did not complete fails."""

    def __init__(self, grader: Grader, turn_index: int) -> None:
        super().__init__(grader)
        self.turn_index = turn_index

    @property
    def expectation_fields(self) -> frozenset[str]:
        return frozenset()

    @property
    def reads_expected_output(self) -> bool:
        return False

    def check_task(self, task: Task) -> None:
        self.grader.check_task(_remove_expectations(task))

    def applies_to(self, task: Task) -> bool:
        return self.grader.applies_to(_remove_expectations(task))

    async def grade(self, transcript: Transcript, task: Task) -> Outcome:
        turn_transcript = transcript.extract_turn(self.turn_index)
        if turn_transcript is None:
            feedback = f"the agent did not complete turn {self.turn_index + 1}"
            return self.create_outcome(transcript.transcript_id, passed=False, score=0.0, feedback=feedback)
        if transcript.has_agent_steps and not turn_transcript.has_agent_steps:
            # The other turns show that calls are recorded, so this turn is known to have made none.
            turn_transcript.add_step(TranscriptStep(step_type=StepType.INTERNAL))
        return await self.grader.grade(turn_transcript, _remove_expectations(task))


class _ScopedGrader(GraderWrapper):
    def __init__(self, grader: Grader) -> None:
        super().__init__(grader)
        if not grader.is_output_check():
            raise InputError(f"`scope` has no effect on {grader.grader_id!r}, which reads no output. Remove it.")


class LastOutputGrader(_ScopedGrader):
    """Applies `grader` to the last turn's output alone, even if it is a prohibition."""

    async def grade(self, transcript: Transcript, task: Task) -> Outcome:
        return await self.grader.grade(transcript.model_copy(update={"conversation_end": None}), task)


class ConversationTextGrader(_ScopedGrader):
    """Applies `grader` to the outputs of all turns, joined by line breaks, instead of to the last."""

    async def grade(self, transcript: Transcript, task: Task) -> Outcome:
        if turns := transcript.turns:
            text = "\n".join(format_value(turn.output) for turn in turns if turn.output is not None)
            is_truncated = any(turn.is_truncated for turn in turns)
            transcript = transcript.model_copy(update={"final_output": text, "is_truncated": is_truncated})
        return await self.grader.grade(transcript, task)


def _remove_expectations(task: Task) -> Task:
    """A task's expected output and calls describe the whole conversation, so a turn's assertion must state its own."""
    context = get_retrieval_context(task.metadata)
    return task.model_copy(update={"expectation": None, "metadata": {"context": context} if context else {}})
