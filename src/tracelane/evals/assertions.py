"""Converts a suite's assertions to descriptions for the grader registry, and isolates the graders that need it."""

import signal
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean
from typing import Any, NoReturn

from pydantic import TypeAdapter

from tracelane.datasets.case_encoding import get_prompt_variables
from tracelane.evals.ipc import EvalJob, JobAccepted
from tracelane.evals.schemas import (
    CONVERSATION_ERROR,
    Assertion,
    BuiltInRubric,
    DescribedAssertion,
    ExactMatchAssertion,
    JsonSchemaAssertion,
    JudgeAssertion,
    LengthAssertion,
    LimitAssertion,
    RubricName,
    TextAssertion,
)
from tracelane.evals.transport import GatewayChannel, JudgeTransport
from tracelens.core.expected_columns import get_retrieval_context
from tracelens.core.grader import CompositeGrader, Grader
from tracelens.core.outcome import Outcome
from tracelens.core.task import EvalSet, Task
from tracelens.core.transcript import Transcript
from tracelens.core.trial import InfraError
from tracelens.graders.assertions import AssertionBuilder
from tracelens.graders.base import find_output_defect
from tracelens.graders.event_chain import EventChainVerifier
from tracelens.graders.negation import NegatedGrader
from tracelens.graders.registry import GraderContext
from tracelens.graders.rubric import NoVerdictError, RubricJudge
from tracelens.graders.similarity import SimilarityGrader
from tracelens.graders.structure import JsonSchemaGrader
from tracelens.graders.text import RegexMatchGrader
from tracelens.graders.tools import ToolCallGrader, TraceConsistencyGrader
from tracelens.graders.wrapper import GraderWrapper
from tracelens.support.errors import InputError
from tracelens.transport.errors import HTTPStatusError

_CPU_TIMEOUT_SECONDS = 2.0
_REGEX_GRADERS = (RegexMatchGrader, JsonSchemaGrader, ToolCallGrader, EventChainVerifier)
_BUILT_IN_RUBRICS: dict[RubricName, str] = {
    "answers_the_question": "The answer gives what the user's last message asks for: directly, completely and "
    "correctly. Evasion, a partial answer, or one that contradicts the reference scores low.",
    "groundedness": "Every factual claim in the answer is supported by the input: its instructions, messages and tool "
    "results. Claims that the input does not support, or contradicts, score low even if they may be true.",
    "instruction_following": "The answer obeys every instruction in the input's system prompt and messages, including "
    "those on format, length, tone and what not to do. Each one that it breaks lowers the score.",
}


class JobGraders:
    """The graders of the suite and of each case. Raise `InputError` for an assertion or a case that cannot run."""

    def __init__(self, job: EvalJob, eval_set: EvalSet, channel: GatewayChannel) -> None:
        _validate_cases(eval_set.tasks, has_suite_assertions=bool(job.assertions))
        builder = AssertionBuilder(_GatewayContext(job, channel))
        self._tasks = eval_set.tasks
        self.suite_graders: list[Grader] = []
        self.assertion_by_grader_id: dict[str, dict[str, Any]] = {}
        assertions = TypeAdapter(list[Assertion]).validate_python(job.assertions)
        for index, assertion in enumerate(assertions):
            kind = assertion.type if isinstance(assertion, DescribedAssertion) else assertion.kind
            grader_id = f"{kind} (assertion {index + 1})"
            for grader in builder.build_graders({"id": grader_id, **_describe_grader(assertion, job)}, grader_id):
                is_limit = isinstance(assertion, LimitAssertion)
                self.suite_graders.append(_CompleteOutputGrader(grader) if is_limit else grader)
                self.assertion_by_grader_id[grader.grader_id] = {"kind": kind} | job.assertions[index]
        self.case_graders = builder.build_eval_set_graders(eval_set)
        self.has_descriptions = bool(self.case_graders) or any("type" in fields for fields in job.assertions)
        """Whether an assertion has the config file's syntax, and so may read steps or pass below a score of 1."""

    def build_acceptance(self) -> JobAccepted:
        call_counts: Counter[str] = Counter()
        for model in _list_models(self.suite_graders):
            call_counts[model] += len(self._tasks)
        for graders in self.case_graders.values():
            call_counts.update(_list_models(graders))
        return JobAccepted(dict(call_counts), self._compute_implied_threshold() if self.has_descriptions else None)

    def _compute_implied_threshold(self) -> float | None:
        case_scores = []
        for task in self._tasks:
            graders = [*self.suite_graders, *self.case_graders.get(task.task_id, ())]
            scores = [_compute_min_passing_score(grader) for grader in graders if not grader.is_advisory]
            case_scores.append(fmean(scores or [0]))
        threshold = round(fmean(case_scores), 9)
        return threshold if threshold < 1 else None


class _GatewayContext(GraderContext):
    """Sends model calls to the proxy, by default to the model under test, and limits the CPU time of other graders."""

    def __init__(self, job: EvalJob, channel: GatewayChannel) -> None:
        embedding_transport = JudgeTransport(channel, is_embedding=True)
        super().__init__({"model": job.candidate.model}, JudgeTransport(channel), embedding_transport)
        self._has_baseline = job.baseline is not None

    def wrap_grader(self, grader: Grader) -> Grader:
        if isinstance(grader, RubricJudge | SimilarityGrader):
            return _ModelGrader(grader, self._has_baseline)
        if isinstance(grader, JsonSchemaGrader):
            _reject_remote_references(grader.schema, grader.grader_id)
        return _CpuLimitedGrader(grader) if isinstance(grader, _REGEX_GRADERS) else grader


def _validate_cases(tasks: Sequence[Task], has_suite_assertions: bool) -> None:
    for task in tasks:
        if task.is_conversation:
            raise InputError(f"The case {task.name[:80]!r}: {CONVERSATION_ERROR}")
        if not has_suite_assertions and not task.assertions:
            raise InputError(
                f"Neither the suite nor the case {task.name[:80]!r} has assertions, so every output would pass. "
                "Add an assertion."
            )


def _list_models(graders: Sequence[Grader]) -> list[str]:
    models = []
    for grader in graders:
        if isinstance(grader, RubricJudge | SimilarityGrader):
            models.append(grader.model)
        models += _list_models([member for member, _ in grader.list_members()])
    return models


def _compute_min_passing_score(grader: Grader) -> float:
    """Return a lower bound of the score with which `grader` can pass."""
    match grader:
        case NegatedGrader():
            return 1.0
        case GraderWrapper():
            return _compute_min_passing_score(grader.grader)
        case RubricJudge() | SimilarityGrader():
            return grader.min_score
        case TraceConsistencyGrader():
            return 0.5
        case EventChainVerifier() if not grader.chain_config.require_all:
            return grader.config.pass_threshold / 2  # the score is halved if the events are out of order
        case CompositeGrader():
            members = [(member, weight) for member, weight in grader.graders if not member.is_advisory]
            if grader.min_pass_ratio is not None:
                return grader.min_pass_ratio * min(_compute_min_passing_score(member) for member, _ in members)
            scores = [_compute_min_passing_score(member) if member.can_fail_composite else 0 for member, _ in members]
            return fmean(scores, [weight for _, weight in members])
    return 1.0


def _describe_grader(assertion: Assertion, job: EvalJob) -> dict[str, Any]:
    """Return the config file's equivalent of `assertion`."""
    match assertion:
        case DescribedAssertion():
            return assertion.model_dump()
        case TextAssertion(kind="contains"):
            return {"type": "contains", "required": assertion.value}
        case TextAssertion(kind="not_contains"):
            return {"type": "contains", "forbidden": assertion.value}
        case TextAssertion():
            return {"type": "regex", "patterns": assertion.value}
        case ExactMatchAssertion():
            return {"type": "exact_match", "expected": assertion.value, "trim": assertion.trim}
        case JsonSchemaAssertion():
            return {"type": "json_schema", "schema": assertion.json_schema, "parse_text": True}
        case LengthAssertion():
            return {"type": "length", "min_chars": assertion.min_chars or 0, "max_chars": assertion.max_chars}
        case LimitAssertion(kind="max_latency_ms"):
            return {"type": "metadata_limit", "key": "latency_ms", "max_value": assertion.value}
        case LimitAssertion():
            hint = "Give the model a price in tracelane.yaml"
            return {"type": "metadata_limit", "key": "cost_usd", "max_value": assertion.value, "missing_hint": hint}
        case JudgeAssertion():
            source = assertion.rubric
            rubric = _BUILT_IN_RUBRICS[source.name] if isinstance(source, BuiltInRubric) else job.stored_rubric
            model = assertion.model or job.candidate.model
            return {"type": "judge", "rubric": rubric, "model": model, "min_score": assertion.min_score}


def _reject_remote_references(schema: Any, grader_id: str) -> None:
    """The grader never fetches a `$ref`, but would report that only after the model calls were paid for."""
    if isinstance(schema, dict):
        reference = schema.get("$ref")
        if isinstance(reference, str) and not reference.startswith("#"):
            raise InputError(
                f"The schema of {grader_id!r} refers to {reference[:200]}, but a remote $ref is not fetched. "
                "Put it in $defs."
            )
        schema = list(schema.values())
    if isinstance(schema, list):
        for child in schema:
            _reject_remote_references(child, grader_id)


class _CompleteOutputGrader(GraderWrapper):
    """Fails an empty or truncated output, which meets a limit on latency or cost only because it is incomplete."""

    async def grade(self, transcript: Transcript, task: Task) -> Outcome:
        if defect := find_output_defect(transcript, task):
            return self.create_outcome(transcript.transcript_id, passed=False, score=0.0, feedback=defect)
        return await self.grader.grade(transcript, task)


class _CpuLimitedGrader(GraderWrapper):
    """A regular expression can backtrack indefinitely without yielding, so only a signal can interrupt it."""

    async def grade(self, transcript: Transcript, task: Task) -> Outcome:
        with _limit_cpu_time():
            return await self.grader.grade(transcript, task)


@contextmanager
def _limit_cpu_time() -> Iterator[None]:
    if sys.platform == "win32":
        yield
        return

    def raise_timeout(*_: object) -> NoReturn:
        raise TimeoutError(f"the check took over {_CPU_TIMEOUT_SECONDS:g} s. Simplify its pattern")

    signal.signal(signal.SIGVTALRM, raise_timeout)
    signal.setitimer(signal.ITIMER_VIRTUAL, _CPU_TIMEOUT_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


class _ModelGrader(GraderWrapper):
    """Adds the system prompt to a judge's input, and reports its model's failures as infrastructure errors."""

    def __init__(self, grader: Grader, has_baseline: bool) -> None:
        super().__init__(grader)
        self._has_baseline = has_baseline

    @property
    def is_score_only(self) -> bool:
        """False with a baseline, whose comparison can fail on the score although the run's inputs do not list it."""
        return self.grader.is_score_only and not self._has_baseline

    async def grade(self, transcript: Transcript, task: Task) -> Outcome:
        model_input = {"system": transcript.metadata["system_prompt"], "messages": task.chat_messages}
        documents = get_retrieval_context(task.input_data | get_prompt_variables(task))
        metadata = task.metadata | {"context": documents} if documents else task.metadata
        judged_task = task.model_copy(update={"input_data": model_input, "metadata": metadata})
        try:
            return await self.grader.grade(transcript, judged_task)
        except (NoVerdictError, HTTPStatusError) as error:
            raise InfraError(str(error)) from None
