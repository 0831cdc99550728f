"""The base classes of graders, and `run_grader`, which calls one with a timeout."""

import asyncio
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from enum import StrEnum
from typing import Any, ClassVar

from pydantic import Field

from tracelens.core.outcome import Crash, Outcome
from tracelens.core.provider import LLMProvider
from tracelens.core.record import Record
from tracelens.core.task import Task
from tracelens.core.transcript import Transcript
from tracelens.core.trial import InfraError
from tracelens.support.errors import InputError
from tracelens.support.retry import RetryPolicy
from tracelens.support.timeouts import Stopwatch, TimeLimitError


class GraderType(StrEnum):
    CODE_BASED = "code_based"
    LLM_BASED = "llm_based"
    HUMAN = "human"
    COMPOSITE = "composite"


class EvalPolicy(StrEnum):
    GATE = "gate"
    WARN = "warn"
    TRACK = "track"


class GraderRole(StrEnum):
    MUST_PASS = "must_pass"
    SCORE_CONTRIBUTOR = "score_contributor"


class GraderConfig(Record):
    pass_threshold: float = Field(default=0.5, ge=0, le=1)
    timeout_seconds: float = Field(default=60.0, gt=0)
    retry_on_error: bool = True
    max_retries: int = Field(default=3, ge=0)
    retry_backoff_seconds: float = Field(default=1.0, ge=0)
    model: str | None = None
    temperature: float = 0.0
    weight: float = Field(default=1.0, ge=0)
    policy: EvalPolicy = EvalPolicy.TRACK
    threshold: float | None = None
    role: GraderRole = GraderRole.SCORE_CONTRIBUTOR


class Grader(ABC):
    """Scores a transcript. One instance grades all trials concurrently."""

    default_policy: ClassVar[EvalPolicy] = EvalPolicy.TRACK
    provenance_version: str | None = None

    def __init__(self, grader_id: str, config: GraderConfig | None = None) -> None:
        self.grader_id = grader_id
        self.config = config or GraderConfig()
        if "policy" not in self.config.model_fields_set:
            # `is_advisory` must be able to tell the class's default from a policy that the user set.
            self.config = self.config.model_copy(update={"policy": self.default_policy})
            self.config.model_fields_set.remove("policy")

    @abstractmethod
    async def grade(self, transcript: Transcript, task: Task) -> Outcome: ...

    def check_task(self, task: Task) -> None:  # noqa: B027 - optional
        """Raise `InputError` if `task` cannot be graded. Called before the first agent call."""

    def applies_to(self, task: Task) -> bool:
        """Return False if this grader has nothing to check for `task`, so that it passes every transcript."""
        return True

    def require_evidence(self, transcript: Transcript, task: Task) -> None:  # noqa: B027 - optional
        """Raise `ValueError` if this grader would fail `transcript` only because something was not recorded."""

    def is_revised_check(self, outcome: Outcome, transcript: Transcript, task: Task) -> bool:
        """Return whether `outcome` depends on a check that baselines without grader hashes were measured without."""
        return False

    async def after_run(self) -> None:  # noqa: B027 - optional
        """Release resources that are bound to the event loop. Called once, after a run's last trial."""

    @property
    def grader_type(self) -> GraderType:
        return GraderType.CODE_BASED

    def list_members(self) -> list[tuple[Grader, float]]:
        """Return the graders that this one calls, with their weights."""
        return []

    def list_model_hashes(self) -> list[str]:
        """Return a hash of the settings of each model that decides this grader's result."""
        members = [member for member, _ in self.list_members() if not member.is_advisory]
        return [model_hash for member in members for model_hash in member.list_model_hashes()]

    def is_output_check(self) -> bool:
        """Return whether this grader checks the output, as opposed to only the steps or the usage."""
        return True

    @property
    def policy(self) -> EvalPolicy:
        return self.config.policy

    @property
    def role(self) -> GraderRole:
        return self.config.role

    @property
    def is_advisory(self) -> bool:
        """Whether the user set a policy under which this grader cannot fail a trial."""
        config = self.config
        return (
            "policy" in config.model_fields_set
            and config.policy != EvalPolicy.GATE
            and config.role != GraderRole.MUST_PASS
        )

    @property
    def can_fail_composite(self) -> bool:
        """Whether a failure of this grader fails a composite that contains it. The default role does not exempt it."""
        if self.is_advisory:
            return False
        is_score_contributor = "role" in self.config.model_fields_set and self.role == GraderRole.SCORE_CONTRIBUTOR
        return self.policy == EvalPolicy.GATE or not is_score_contributor

    @property
    def is_score_only(self) -> bool:
        """Whether this grader passes at any score."""
        return False

    @property
    def reads_expected_output(self) -> bool:
        """Whether the result is known to depend on the task's expected output."""
        return any(member.reads_expected_output for member, _ in self.list_members())

    @property
    def expectation_fields(self) -> frozenset[str] | None:
        """The fields of `TaskExpectation`, besides `expected_output`, that this grader reads. None if unknown."""
        return None

    @property
    def config_fields(self) -> frozenset[str] | None:
        """The fields of `config`, besides those that apply to every grader, that this one reads. None if unknown."""
        return None

    @property
    def time_limit(self) -> float | None:
        """The timeout of `grade` in seconds, or None for no timeout."""
        return self.config.timeout_seconds

    def create_outcome(
        self,
        trial_id: str,
        passed: bool,
        score: float,
        metrics: dict[str, float] | None = None,
        feedback: str | None = None,
        **extra_fields: Any,
    ) -> Outcome:
        return Outcome(
            trial_id=trial_id,
            grader_id=self.grader_id,
            passed=passed,
            score=score,
            metrics=metrics or {},
            feedback=feedback,
            advisory=self.is_advisory,
            **extra_fields,
        )


def is_built_in(grader: Grader) -> bool:
    """Return whether all methods of `grader` are this package's. A subclass may still set arguments in `__init__`."""
    if type(grader).__module__.startswith("tracelens."):
        return True
    for grader_class in type(grader).__mro__:
        if grader_class.__module__.startswith("tracelens."):
            continue
        for name, member in vars(grader_class).items():
            if not name.startswith("__") and (callable(member) or isinstance(member, property)):
                return False
    return True


class CodeGrader(Grader):
    """Computes metrics from a transcript, and derives the result from them."""

    @abstractmethod
    def compute_metrics(self, transcript: Transcript, task: Task) -> dict[str, float]: ...

    @abstractmethod
    def determine_pass(self, metrics: dict[str, float], task: Task) -> tuple[bool, float]:
        """Return `(passed, score)`."""

    def explain_failure(self, transcript: Transcript, task: Task) -> str | None:
        """Return feedback for a transcript that did not pass."""
        return None

    async def grade(self, transcript: Transcript, task: Task) -> Outcome:
        metrics = self.compute_metrics(transcript, task)
        passed, score = self.determine_pass(metrics, task)
        feedback = None if passed else self.explain_failure(transcript, task)
        return self.create_outcome(transcript.transcript_id, passed, score, metrics, feedback)


class LLMGrader(Grader):
    """Grades by calling a model. Failed calls and unparsable responses are retried."""

    final_errors: ClassVar[tuple[type[Exception], ...]] = (NotImplementedError, MemoryError)
    """Errors that are never retried."""

    def __init__(
        self,
        grader_id: str,
        model: str = "gpt-4",
        config: GraderConfig | None = None,
        provider: LLMProvider | None = None,
    ) -> None:
        super().__init__(grader_id, config)
        self.model = self.config.model or model
        self.provider = provider

    @abstractmethod
    def build_grading_prompt(self, transcript: Transcript, task: Task) -> str: ...

    @abstractmethod
    def parse_llm_response(self, response: str, task: Task) -> tuple[bool, float, dict[str, float], str]:
        """Return `(passed, score, metrics, feedback)`. Raise if `response` contains no verdict."""

    @property
    def grader_type(self) -> GraderType:
        return GraderType.LLM_BASED

    @property
    def time_limit(self) -> None:
        """None, because `call_time_limit` applies to each model call instead."""

    @property
    def call_time_limit(self) -> float | None:
        """The timeout of one model call in seconds, or None for no timeout."""
        return self.config.timeout_seconds

    async def grade(self, transcript: Transcript, task: Task) -> Outcome:
        return await self.grade_prompt(self.build_grading_prompt(transcript, task), transcript, task)

    async def grade_prompt(self, prompt: str, transcript: Transcript, task: Task) -> Outcome:
        retry_count = 0
        while True:
            try:
                return await self._request_outcome(prompt, transcript, task)
            except self.final_errors:
                raise
            except Exception:
                delay_seconds = self._compute_retry_delay(retry_count)
                if delay_seconds is None:
                    raise
            await asyncio.sleep(delay_seconds)
            retry_count += 1

    def _compute_retry_delay(self, retry_count: int) -> float | None:
        # Built after a failure and not in `__init__`, because callers may change `config` in between.
        max_retries = self.config.max_retries if self.config.retry_on_error else 0
        retry_policy = RetryPolicy(max_retries=max_retries, base_delay_seconds=self.config.retry_backoff_seconds)
        return retry_policy.compute_delay(retry_count)

    async def _request_outcome(self, prompt: str, transcript: Transcript, task: Task) -> Outcome:
        try:
            response = await Stopwatch().run(self._call_llm(prompt), self.call_time_limit)
        except TimeLimitError as error:
            raise InfraError(f"the judge {error}") from None
        parsed_response = self.parse_llm_response(response, task)
        return self.create_outcome(transcript.transcript_id, *parsed_response, reasoning=response)

    async def _call_llm(self, prompt: str) -> str:
        if self.provider is None:
            raise NotImplementedError("Pass a provider to the grader, or override _call_llm.")
        explicit_fields = self.config.model_fields_set & {"model", "temperature"}
        return await self.provider.complete(prompt, **self.config.model_dump(include=explicit_fields))


class CompositeGrader(Grader):
    """Scores the weighted mean of the deciding `graders`. It fails if one fails, unless that only adds to the score.

    With `min_pass_ratio`, it passes instead if the members that pass have at least that fraction of the weight.
    """

    def __init__(
        self,
        grader_id: str,
        graders: Sequence[tuple[Grader, float]],
        config: GraderConfig | None = None,
        *,
        min_pass_ratio: float | None = None,
    ) -> None:
        super().__init__(grader_id, config)
        self.graders = list(graders)
        self.min_pass_ratio = min_pass_ratio
        if min_pass_ratio is not None and not 0 < min_pass_ratio <= 1:
            raise InputError(f"min_pass_ratio of {grader_id!r} must be above 0 and at most 1, got {min_pass_ratio}.")
        weights = [weight for _, weight in self.graders]
        has_valid_weights = weights and min(weights) >= 0 and 0 < sum(weights) < math.inf
        if not has_valid_weights:
            raise InputError(f"{grader_id} needs members whose weights are not negative and not all 0.")
        if not any(weight for _, weight in self._list_scored_members()):
            raise InputError(f"Only advisory members of {grader_id!r} have a weight above 0. Give another member one.")
        is_required = self.policy == EvalPolicy.GATE or self.role == GraderRole.MUST_PASS
        if is_required and self.is_advisory:
            raise InputError(f"{grader_id!r} cannot fail: all its members are advisory. Remove a member's policy.")

    @property
    def grader_type(self) -> GraderType:
        return GraderType.COMPOSITE

    def list_members(self) -> list[tuple[Grader, float]]:
        return self.graders

    def is_output_check(self) -> bool:
        return any(member.is_output_check() for member, _ in self._list_scored_members())

    def require_evidence(self, transcript: Transcript, task: Task) -> None:
        for member, _ in self._list_scored_members():
            member.require_evidence(transcript, task)

    @property
    def is_advisory(self) -> bool:
        return super().is_advisory or (is_built_in(self) and all(member.is_advisory for member, _ in self.graders))

    @property
    def is_score_only(self) -> bool:
        if self.min_pass_ratio is not None:
            return is_built_in(self) and self._meets_pass_ratio(lambda member: member.is_score_only)
        can_fail = any(member.can_fail_composite and not member.is_score_only for member, _ in self.graders)
        return is_built_in(self) and not can_fail

    @property
    def expectation_fields(self) -> frozenset[str] | None:
        return collect_expectation_fields(member for member, _ in self.graders) if is_built_in(self) else None

    @property
    def config_fields(self) -> frozenset[str] | None:
        return frozenset() if is_built_in(self) else None

    @property
    def time_limit(self) -> float | None:
        """None by default, because each member has a timeout."""
        return self.config.timeout_seconds if "timeout_seconds" in self.config.model_fields_set else None

    def check_task(self, task: Task) -> None:
        for member, _ in self.graders:
            member.check_task(task)

    def applies_to(self, task: Task) -> bool:
        if self.min_pass_ratio is not None:
            return not self._meets_pass_ratio(lambda member: not member.applies_to(task))
        return any(member.applies_to(task) for member, _ in self._list_scored_members())

    async def after_run(self) -> None:
        for member, _ in self.graders:
            await member.after_run()

    async def grade(self, transcript: Transcript, task: Task) -> Outcome:
        metrics: dict[str, float] = {}
        scored_members = self._list_scored_members()
        deciding_scores = []
        all_scores = []
        messages = []
        failed_members = []
        has_revised_check = False
        for member, weight in self.graders:
            outcome = await run_grader(member, transcript, task)
            metrics |= {f"{member.grader_id}.{name}": value for name, value in outcome.metrics.items()}
            all_scores.append((outcome.get_score_with_advisory(), weight))
            if (member, weight) not in scored_members:
                if outcome.grader_error:
                    messages.append(f"{member.grader_id} (advisory) raised {outcome.feedback}")
                continue
            if outcome.grader_error:
                feedback = f"{outcome.feedback} (in {member.grader_id})"
                return outcome.model_copy(update={"grader_id": self.grader_id, "feedback": feedback})
            deciding_scores.append((outcome.score, weight))
            has_revised_check |= outcome.revised_check
            if not outcome.passed and (member.can_fail_composite or self.min_pass_ratio is not None):
                failed_members.append(member)
                messages.append(f"{member.grader_id}: {outcome.feedback or 'failed'}")
        passed = self._meets_pass_ratio(lambda member: member not in failed_members)
        score = _compute_weighted_mean(deciding_scores)
        outcome = self.create_outcome(transcript.transcript_id, passed, score, metrics, "; ".join(messages) or None)
        outcome.revised_check = has_revised_check
        if all_scores != deciding_scores:
            outcome.score_with_advisory = _compute_weighted_mean(all_scores)
        return outcome

    def _meets_pass_ratio(self, is_passing: Callable[[Grader], bool]) -> bool:
        results = [(float(is_passing(member)), weight) for member, weight in self._list_scored_members()]
        if self.min_pass_ratio is None:
            return all(result for result, _ in results)
        return round(_compute_weighted_mean(results), 9) >= round(self.min_pass_ratio, 9)

    def _list_scored_members(self) -> list[tuple[Grader, float]]:
        """Return the members that are not advisory, or all of them if the composite has no other."""
        return [(member, weight) for member, weight in self.graders if not member.is_advisory] or self.graders


def collect_expectation_fields(graders: Iterable[Grader]) -> frozenset[str] | None:
    """Return the union of the graders' `expectation_fields`, or None if those of one grader are unknown."""
    field_names: frozenset[str] = frozenset()
    for grader in graders:
        grader_fields = grader.expectation_fields
        if grader_fields is None:
            return None
        field_names |= grader_fields
    return field_names


def _compute_weighted_mean(scores_and_weights: list[tuple[float, float]]) -> float:
    weighted_sum = math.fsum(score * weight for score, weight in scores_and_weights)
    total_weight = math.fsum(weight for _, weight in scores_and_weights)
    return min(weighted_sum / total_weight, 1.0)


async def run_grader(grader: Grader, transcript: Transcript, task: Task) -> Outcome:
    """Call `grader.grade` with its timeout. An exception, a timeout or an invalid result is returned as a `Crash`."""
    try:
        outcome: object = await Stopwatch().run(grader.grade(transcript, task), grader.time_limit)
        if not isinstance(outcome, Outcome):
            raise TypeError(f"grade() returned {type(outcome).__name__}, not an Outcome")
        if not 0 <= outcome.score <= 1:
            raise ValueError(f"the score {outcome.score} is not between 0 and 1")
        if outcome.score < 1 and grader.is_revised_check(outcome, transcript, task):
            outcome.revised_check = True
    except TimeLimitError as error:
        return Crash.of(grader.grader_id, TimeoutError(f"it {error}; GraderConfig.timeout_seconds sets that"))
    except Exception as error:
        return Crash.of(grader.grader_id, error)
    return outcome
