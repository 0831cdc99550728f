"""The grader that checks a transcript's steps for expected events and their order."""

from enum import StrEnum
from itertools import pairwise
from typing import Any, Self

from pydantic import Field, model_validator

from tracelens.core.grader import GraderConfig, is_built_in
from tracelens.core.record import Record
from tracelens.core.task import Task, require_unique
from tracelens.core.transcript import HTTP_REQUEST_TOOL, StepType, Transcript, TranscriptStep
from tracelens.graders.base import RuleResult, compile_pattern, compute_pass_fraction
from tracelens.graders.step_sources import StepGrader
from tracelens.support.errors import InputError
from tracelens.support.validation import validate_model


class OrderingMode(StrEnum):
    STRICT = "strict"
    UNORDERED = "unordered"
    PARTIAL = "partial"


class EventMatchType(StrEnum):
    TOOL_NAME = "tool_name"
    TOOL_NAME_AND_ARGS = "tool_name_and_args"
    CONTENT_REGEX = "content_regex"
    STEP_TYPE = "step_type"
    RESULT_REGEX = "result_regex"


_REQUIRED_FIELD_BY_MATCH_TYPE = {
    EventMatchType.TOOL_NAME: "tool_name",
    EventMatchType.TOOL_NAME_AND_ARGS: "tool_name",
    EventMatchType.CONTENT_REGEX: "content_pattern",
    EventMatchType.STEP_TYPE: "step_type",
    EventMatchType.RESULT_REGEX: "content_pattern",
}
_MATCH_TYPES_BY_FIELD = {
    "tool_name": (EventMatchType.TOOL_NAME, EventMatchType.TOOL_NAME_AND_ARGS, EventMatchType.RESULT_REGEX),
    "argument_patterns": (EventMatchType.TOOL_NAME_AND_ARGS,),
    "content_pattern": (EventMatchType.CONTENT_REGEX, EventMatchType.RESULT_REGEX),
    "step_type": (EventMatchType.STEP_TYPE,),
}
_REGEX_PREFIX = "re:"


class EventExpectation(Record):
    event_id: str
    match_type: EventMatchType
    tool_name: str | None = None
    argument_patterns: dict[str, str] | None = None
    content_pattern: str | None = None
    step_type: StepType | None = None
    after: list[str] = Field(default_factory=list)

    @model_validator(mode="after")
    def _validate_fields(self) -> Self:
        required_field = _REQUIRED_FIELD_BY_MATCH_TYPE[self.match_type]
        if not getattr(self, required_field):
            raise ValueError(f"an event matched by {self.match_type} needs {required_field}.")
        for field_name, match_types in _MATCH_TYPES_BY_FIELD.items():
            if getattr(self, field_name) and self.match_type not in match_types:
                raise ValueError(
                    f"{field_name} has no effect on an event matched by {self.match_type}. "
                    f"Remove it, or set match_type to {' or '.join(match_types)}."
                )
        compile_pattern(self.content_pattern or "")
        for pattern in (self.argument_patterns or {}).values():
            if pattern.startswith(_REGEX_PREFIX):
                compile_pattern(pattern.removeprefix(_REGEX_PREFIX))
        return self

    @property
    def requires_agent_step(self) -> bool:
        """False if the agent's output, or the adapter's HTTP request, can match this event."""
        if self.match_type == EventMatchType.STEP_TYPE:
            return self.step_type in (StepType.LLM_CALL, StepType.TOOL_CALL, StepType.INTERNAL)
        return self.tool_name not in (None, HTTP_REQUEST_TOOL)

    def matches(self, step: TranscriptStep) -> bool:
        if self.match_type == EventMatchType.STEP_TYPE:
            return step.step_type == self.step_type
        if self.match_type == EventMatchType.CONTENT_REGEX:
            return self._matches_content(step.content)
        call = step.tool_call
        if call is None or self.tool_name not in (None, call.tool_name):
            return False
        if self.match_type == EventMatchType.RESULT_REGEX:
            return self._matches_content(call.result)
        if self.match_type == EventMatchType.TOOL_NAME:
            return True
        return all(
            name in call.arguments and _matches_argument(str(call.arguments[name]), pattern)
            for name, pattern in (self.argument_patterns or {}).items()
        )

    def _matches_content(self, value: Any) -> bool:
        return value is not None and bool(compile_pattern(self.content_pattern or "").search(str(value)))


def _matches_argument(text: str, pattern: str) -> bool:
    if pattern.startswith(_REGEX_PREFIX):
        return bool(compile_pattern(pattern.removeprefix(_REGEX_PREFIX)).search(text))
    return text == pattern


class EventChainConfig(Record):
    expected_events: list[EventExpectation]
    ordering: OrderingMode = OrderingMode.STRICT
    require_all: bool = True
    score_per_event: bool = True

    @model_validator(mode="after")
    def _validate_references(self) -> Self:
        if not self.expected_events:
            raise ValueError("expected_events is empty, so the chain would pass everything. Add an event.")
        event_ids = [event.event_id for event in self.expected_events]
        require_unique(event_ids, "event")
        for index, event in enumerate(self.expected_events):
            for predecessor_id in event.after:
                if predecessor_id not in event_ids:
                    raise ValueError(f"`after` names {predecessor_id!r}, which is not an expected event.")
                is_implied = self.ordering == OrderingMode.STRICT and predecessor_id in event_ids[:index]
                if self.ordering != OrderingMode.PARTIAL and not is_implied:
                    raise ValueError(
                        f"`after` of the event {event.event_id!r} has no effect with the ordering {self.ordering}. "
                        "Set ordering to partial."
                    )
        return self


class EventChainVerifier(StepGrader):
    def __init__(
        self,
        grader_id: str,
        chain_config: EventChainConfig,
        config: GraderConfig | None = None,
        *,
        allow_no_steps: bool = False,
    ) -> None:
        super().__init__(grader_id, config, allow_no_steps)
        self.chain_config = validate_model(EventChainConfig, chain_config, f"The chain of {grader_id!r}")
        if self.is_score_only and not self.chain_config.score_per_event:
            raise InputError(f"The grader {grader_id!r} would pass everything. Set a pass_threshold above 0.")

    @property
    def is_score_only(self) -> bool:
        return not self.chain_config.require_all and self.config.pass_threshold == 0

    @property
    def config_fields(self) -> frozenset[str] | None:
        if not is_built_in(self):
            return None
        return frozenset() if self.chain_config.require_all else frozenset({"pass_threshold"})

    def reads_agent_steps(self, task: Task) -> bool:
        return any(event.requires_agent_step for event in self.chain_config.expected_events)

    def examine(self, transcript: Transcript, task: Task) -> RuleResult:
        events = self.chain_config.expected_events
        step_indices = self._match_events(transcript)
        missing = [f"{event.event_id} did not happen" for event in events if event.event_id not in step_indices]
        misordered = [
            f"{later_id} did not come after {earlier_id}"
            for earlier_id, later_id in self._list_ordered_pairs(step_indices)
            if earlier_id not in step_indices or step_indices[earlier_id] > step_indices[later_id]
        ]
        metrics = {
            "events_found": len(step_indices),
            "events_missing": len(missing),
            "events_total": len(events),
            "events_found_ratio": compute_pass_fraction(len(events), len(missing)),
            "ordering_correct": float(not misordered),
        }
        return RuleResult(metrics, missing + misordered)

    def determine_pass(self, metrics: dict[str, float], task: Task) -> tuple[bool, float]:
        matched_fraction = metrics["events_found_ratio"]
        score = matched_fraction if metrics["ordering_correct"] else matched_fraction / 2
        passed = score == 1 if self.chain_config.require_all else matched_fraction >= self.config.pass_threshold
        return passed, score if self.chain_config.score_per_event else float(passed)

    def _match_events(self, transcript: Transcript) -> dict[str, int]:
        """Map each event's id to the index of its first matching step that no earlier event has matched."""
        step_indices: dict[str, int] = {}
        matched_indices = set()
        for event in self.chain_config.expected_events:
            for index, step in enumerate(transcript.steps):
                if index not in matched_indices and event.matches(step):
                    step_indices[event.event_id] = index
                    matched_indices.add(index)
                    break
        return step_indices

    def _list_ordered_pairs(self, step_indices: dict[str, int]) -> list[tuple[str, str]]:
        """Return the (earlier, later) pairs of event ids that `ordering` requires of the matched events."""
        match self.chain_config.ordering:
            case OrderingMode.STRICT:
                return list(pairwise(step_indices))
            case OrderingMode.PARTIAL:
                events = [event for event in self.chain_config.expected_events if event.event_id in step_indices]
                return [(earlier_id, event.event_id) for event in events for earlier_id in event.after]
            case OrderingMode.UNORDERED:
                return []
