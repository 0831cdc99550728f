"""The grader that inverts the result of another."""

from tracelens.core.grader import Grader
from tracelens.core.outcome import Outcome
from tracelens.core.task import Task
from tracelens.core.transcript import Transcript
from tracelens.graders.base import find_output_defect, list_earlier_outputs
from tracelens.graders.text import is_text_search
from tracelens.graders.wrapper import GraderWrapper
from tracelens.support.errors import InputError


class NegatedGrader(GraderWrapper):
    """Scores 1 if `grader` fails, and 0 if it passes. A failure for a lack of evidence never becomes a pass."""

    def __init__(self, grader: Grader) -> None:
        super().__init__(grader)
        if grader.is_score_only:
            raise InputError(f"The grader {grader.grader_id!r} passes at any score, so with `negate` it always fails.")

    async def grade(self, transcript: Transcript, task: Task) -> Outcome:
        trial_id = transcript.transcript_id
        if not self.applies_to(task):
            return self.create_outcome(trial_id, passed=True, score=1.0)
        self.require_evidence(transcript, task)
        if self.is_output_check() and (defect := find_output_defect(transcript, task)):
            return self.create_outcome(trial_id, passed=False, score=0.0, feedback=defect)
        outcome = await self.grader.grade(transcript, task)
        if outcome.grader_error:
            return outcome
        feedback = None
        if outcome.passed:
            details = f": {outcome.feedback}" if outcome.feedback else ""
            feedback = f"the check is negated, and it passed{details}"
        elif turn_number := await self._find_passing_turn(transcript, task):
            feedback = f"the check is negated, and it passed (turn {turn_number})"
        passed = feedback is None
        return self.create_outcome(trial_id, passed, float(passed), outcome.metrics, feedback)

    async def _find_passing_turn(self, transcript: Transcript, task: Task) -> int | None:
        """Return the number of the first earlier turn that has the text which this grader prohibits."""
        for number, output in list_earlier_outputs(transcript) if is_text_search(self.grader) else ():
            outcome = await self.grader.grade(transcript.model_copy(update={"final_output": output}), task)
            if outcome.passed:
                return number
        return None
