"""The base class of graders that change how another grader is applied."""

from tracelens.core.grader import Grader, GraderType
from tracelens.core.task import Task
from tracelens.core.transcript import Transcript


class GraderWrapper(Grader):
    """Has the id and the config of `grader`, and delegates everything but `grade` to it."""

    def __init__(self, grader: Grader) -> None:
        super().__init__(grader.grader_id)
        self.config = grader.config
        self.grader = grader

    @property
    def grader_type(self) -> GraderType:
        return self.grader.grader_type

    @property
    def is_advisory(self) -> bool:
        return self.grader.is_advisory

    @property
    def is_score_only(self) -> bool:
        return self.grader.is_score_only

    @property
    def expectation_fields(self) -> frozenset[str] | None:
        return self.grader.expectation_fields

    @property
    def time_limit(self) -> float | None:
        return self.grader.time_limit

    def list_members(self) -> list[tuple[Grader, float]]:
        return [(self.grader, 1.0)]

    def is_output_check(self) -> bool:
        return self.grader.is_output_check()

    def check_task(self, task: Task) -> None:
        self.grader.check_task(task)

    def applies_to(self, task: Task) -> bool:
        return self.grader.applies_to(task)

    def require_evidence(self, transcript: Transcript, task: Task) -> None:
        self.grader.require_evidence(transcript, task)

    async def after_run(self) -> None:
        await self.grader.after_run()
