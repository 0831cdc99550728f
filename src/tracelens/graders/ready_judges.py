"""Judges with a built-in rubric. Baselines hash each rubric, so an edit to one invalidates them."""

from collections.abc import Sequence
from typing import Any, ClassVar

from tracelens.core.grader import GraderConfig
from tracelens.core.task import Task
from tracelens.core.transcript import Transcript
from tracelens.graders.judge_context import (
    DEFAULT_MAX_CONTEXT_CHARS,
    ContextName,
    has_call_evidence,
    remove_retrieval_context,
)
from tracelens.graders.rubric import DEFAULT_MIN_SCORE, RubricJudge
from tracelens.llm.client import ChatConfig, ClientPool


class _ReadyJudge(RubricJudge):
    """`context` replaces `default_context`."""

    built_in_rubric: ClassVar[str]
    default_context: ClassVar[tuple[ContextName, ...]] = ()

    def __init__(
        self,
        grader_id: str,
        *,
        chat: ChatConfig,
        min_score: float = DEFAULT_MIN_SCORE,
        context: Sequence[ContextName] | ContextName = (),
        max_context_chars: int = DEFAULT_MAX_CONTEXT_CHARS,
        config: GraderConfig | None = None,
        clients: ClientPool | None = None,
    ) -> None:
        super().__init__(
            grader_id,
            rubric=self.built_in_rubric,
            chat=chat,
            min_score=min_score,
            context=context or self.default_context,
            max_context_chars=max_context_chars,
            config=config,
            clients=clients,
        )

    @property
    def reads_expected_output(self) -> bool:
        return False

    def check_task(self, task: Task) -> None:
        """These judges read no expected output, so its column may be ambiguous."""

    def collect_parts(self, transcript: Transcript, task: Task) -> dict[str, Any]:
        return super().collect_parts(transcript, task) | {"reference": None}


class FaithfulnessJudge(_ReadyJudge):
    built_in_rubric = (
        "The answer is faithful to its sources: the retrieved documents, or the tool results if those are given. "
        "List the answer's factual claims. The score is the fraction of them that the sources state or directly "
        "imply. A claim that the sources do not support counts against it, even if it is true. A claim that the "
        "sources contradict limits the score to 0.3. An answer that only says that it does not know scores 1."
    )
    default_context = ("retrieval",)

    def collect_parts(self, transcript: Transcript, task: Task) -> dict[str, Any]:
        parts = super().collect_parts(transcript, task)
        if "retrieval" in (self.context or ()):  # so that the documents appear once, and within the size limit
            parts["input"] = remove_retrieval_context(parts["input"])
            parts["answer"] = remove_retrieval_context(parts["answer"])
        return parts


class AnswerRelevanceJudge(_ReadyJudge):
    built_in_rubric = (
        "The answer addresses what the user's last message asks: directly, completely, and without unrelated "
        "material. Do not grade whether it is true. An answer to part of the request scores about 0.5. An evasion, "
        "or an answer to another question, scores 0."
    )


class GoalCompletionJudge(_ReadyJudge):
    """The goal is the simulated user's instructions, or else the user's messages. Recorded tool calls are included."""

    built_in_rubric = (
        "By the end of the conversation, the agent has achieved the user's goal. The goal section states it, if "
        "there is one; otherwise infer it from the user's messages. If tool calls are given, an action counts only "
        "if a successful call performed it, whatever the agent says. A goal that is partly achieved scores about "
        "0.5. One that is not achieved, or only promised, scores 0."
    )
    default_context = ("conversation",)

    def select_context(self, transcript: Transcript) -> set[ContextName]:
        names = super().select_context(transcript)
        names.add("conversation")
        if has_call_evidence(transcript):
            names.add("tool_calls")
        return names

    def collect_parts(self, transcript: Transcript, task: Task) -> dict[str, Any]:
        return {"goal": task.user.instructions if task.user else None} | super().collect_parts(transcript, task)
