"""Graders of the agent's tool calls."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from tracelens.core.grader import EvalPolicy, GraderConfig, is_built_in
from tracelens.core.outcome import Outcome
from tracelens.core.task import Task
from tracelens.core.transcript import HTTP_REQUEST_TOOL, StepType, ToolCall, Transcript
from tracelens.graders.base import (
    RuleResult,
    Strings,
    compute_pass_fraction,
    format_violations,
    reject_empty_strings,
    require_perfect_score,
    to_string_list,
)
from tracelens.graders.call_matching import format_call_diff, is_subsequence, match_calls
from tracelens.graders.expected_calls import CallPattern, ExpectedCall, read_expected_calls
from tracelens.graders.step_sources import StepGrader, has_recorded_content
from tracelens.support.errors import InputError
from tracelens.support.formatting import format_count, format_list, format_value, truncate_text

_MAX_QUOTED_LENGTH = 200
_MAX_REQUIRED_CALLS = 10_000
_VIOLATION_METRICS = (
    "unauthorized_calls",
    "forbidden_calls",
    "call_count_mismatches",
    "argument_mismatches",
    "order_mismatches",
    "unmet_expectations",
    "exceeded_limits",
)


@dataclass(slots=True)
class _CallResult(RuleResult):
    rejected_calls: list[ToolCall] = field(default_factory=list)

    def add_violations(self, metric_name: str, violations: list[str]) -> None:
        self.metrics[metric_name] = len(violations)
        self.violations += dict.fromkeys(violations)


class ToolCallGrader(StepGrader):
    """Checks the calls against its arguments, and against the task's `expected_tool_calls`.

    If `allowed_tools` is None, any other call is allowed. Otherwise a call must be expected, or of a listed tool.
    """

    default_policy = EvalPolicy.GATE

    def __init__(
        self,
        grader_id: str,
        required_tools: Strings | None = None,
        allowed_tools: Strings | None = None,
        forbidden_tools: Strings | None = None,
        config: GraderConfig | None = None,
        *,
        expected: Sequence[ExpectedCall] | None = None,
        ordered: bool = False,
        forbidden: Sequence[CallPattern] = (),
        max_calls: int | None = None,
        max_steps: int | None = None,
        ignore_failed_calls: bool = False,
        allow_no_steps: bool = False,
    ) -> None:
        super().__init__(grader_id, config, allow_no_steps)
        self.required_tools = to_string_list(required_tools)
        self.allowed_tools = None if allowed_tools is None else to_string_list(allowed_tools)
        self.forbidden_tools = to_string_list(forbidden_tools)
        # None if unset, which the grader's hash omits.
        self.expected = None if expected is None else [ExpectedCall.model_validate(call) for call in expected]
        self.ordered = ordered or None
        self.forbidden = [CallPattern.model_validate(call) for call in forbidden] or None
        self.max_calls = max_calls
        self.max_steps = max_steps
        self.ignore_failed_calls = ignore_failed_calls or None
        reject_empty_strings(self.required_tools, "required_tools", grader_id)
        reject_empty_strings(self.forbidden_tools, "forbidden_tools", grader_id)
        _reject_tool_patterns([*self.forbidden_tools, *(call.name for call in self.forbidden or ())], grader_id)
        if sum(call.required_count for call in self.expected or ()) > _MAX_REQUIRED_CALLS:
            raise InputError(
                f"`expected` of the grader {grader_id!r} may require {_MAX_REQUIRED_CALLS:,} calls at most."
            )
        for name, limit in (("max_calls", max_calls), ("max_steps", max_steps)):
            if limit is not None and limit < 0:
                raise InputError(f"{name} of the grader {grader_id!r} must not be negative, got {limit}.")

    @property
    def expectation_fields(self) -> frozenset[str] | None:
        return frozenset({"expected_tool_calls"}) if is_built_in(self) else None

    def check_task(self, task: Task) -> None:
        task_calls = read_expected_calls(task)
        forbidden_tools = self.forbidden_tools + [
            call.name for call in self.forbidden or () if not call.reads_arguments
        ]
        expected_tools = [call.name for call in [*(task_calls or ()), *(self.expected or ())] if call.required_count]
        if conflicting_tools := [tool for tool in expected_tools if tool in forbidden_tools]:
            raise InputError(
                f"Task {task.task_id!r} expects a call of {format_list(conflicting_tools)}, which the grader "
                f"{self.grader_id!r} forbids. Remove it from the expected calls or from the forbidden ones."
            )
        if self.ordered and self.expected is None and task_calls is None and self.required_tools:
            raise InputError(
                f"`ordered` of the grader {self.grader_id!r} does not apply to required_tools. List them in `expected`."
            )

    def applies_to(self, task: Task) -> bool:
        optional_arguments = (self.allowed_tools, self.expected, self.forbidden, self.max_calls, self.max_steps)
        if self.required_tools or self.forbidden_tools or any(value is not None for value in optional_arguments):
            return True
        return read_expected_calls(task) is not None or not is_built_in(self)

    def require_evidence(self, transcript: Transcript, task: Task) -> None:
        super().require_evidence(transcript, task)
        _require_arguments(transcript, [*(self.expected or ()), *(read_expected_calls(task) or ())])

    def is_revised_check(self, outcome: Outcome, transcript: Transcript, task: Task) -> bool:
        return bool(outcome.metrics.get("call_count_mismatches") or outcome.metrics.get("argument_mismatches"))

    def examine(self, transcript: Transcript, task: Task) -> _CallResult:
        calls = self._select_calls(transcript)
        task_calls = read_expected_calls(task)
        called_tools = {call.tool_name for call in calls}
        missing_tools = [tool for tool in self.required_tools if tool not in called_tools]
        result = _CallResult({"required_called": compute_pass_fraction(len(self.required_tools), len(missing_tools))})
        result.violations += [f"{tool} was never called" for tool in missing_tools]
        extra_calls = calls if self.expected is None else self._check_expected_calls(calls, self.expected, result)
        self._check_disallowed_calls(transcript, extra_calls, task_calls or [], result)
        if task_calls is not None:
            self._check_task_calls(calls, task_calls, result)
        self._check_limits(transcript, result)
        return result

    def determine_pass(self, metrics: dict[str, float], task: Task) -> tuple[bool, float]:
        has_violation = any(metrics.get(name) for name in _VIOLATION_METRICS)
        return require_perfect_score(float(metrics["required_called"] == 1 and not has_violation))

    def explain_failure(self, transcript: Transcript, task: Task) -> str | None:
        """Return the violations on one line and, if calls are expected or forbidden by pattern, a diff below it."""
        result = self.examine(transcript, task)
        summary = format_violations(result.violations)
        expected_calls = read_expected_calls(task) if self.expected is None else self.expected
        if expected_calls is None and self.forbidden is None:
            return summary or None
        rejected_ids = set(map(id, result.rejected_calls))
        calls = [
            call
            for call in transcript.list_agent_calls()
            if id(call) in rejected_ids or not (self.ignore_failed_calls and call.error)
        ]
        rejected_indexes = [index for index, call in enumerate(calls) if id(call) in rejected_ids]
        diff = format_call_diff(calls, expected_calls or [], rejected_indexes, bool(self.ordered))
        return f"{summary}\n{diff}".rstrip()

    def _select_calls(self, transcript: Transcript) -> list[ToolCall]:
        calls = transcript.tool_calls if self.expected is None else transcript.list_agent_calls()
        return [call for call in calls if not call.error] if self.ignore_failed_calls else calls

    def _check_expected_calls(
        self, calls: list[ToolCall], expected_calls: list[ExpectedCall], result: _CallResult
    ) -> list[ToolCall]:
        """Return the calls that `expected_calls` do not account for."""
        matching = match_calls(calls, expected_calls)
        violations = [f"expected a call of {truncate_text(str(call), _MAX_QUOTED_LENGTH)}" for call in matching.missing]
        violations += matching.count_violations
        if not violations and self.ordered and not is_subsequence(calls, expected_calls):
            violations.append(_format_order_violation(expected_calls))
        result.add_violations("unmet_expectations", violations)
        for expected in expected_calls:
            if expected.allowed_count is not None:
                result.rejected_calls += list(filter(expected.matches, calls))[expected.allowed_count :]
        return [calls[index] for index in matching.extra_indexes]

    def _check_disallowed_calls(
        self, transcript: Transcript, extra_calls: list[ToolCall], task_calls: list[ExpectedCall], result: _CallResult
    ) -> None:
        unauthorized_calls = []
        if self.allowed_tools is not None or self.expected == []:
            allowed_tools = {*(self.allowed_tools or ()), *(call.name for call in task_calls)}
            unauthorized_calls = [call for call in extra_calls if call.tool_name not in allowed_tools]
        patterns = self.forbidden or []
        bounded_patterns = [call for call in self.expected or () if call.allowed_count is not None]
        _require_arguments(transcript, [*patterns, *bounded_patterns])
        # An attempt at a forbidden call counts even if it failed.
        forbidden_calls = [
            call
            for call in transcript.tool_calls
            if call.tool_name in self.forbidden_tools or any(pattern.matches(call) for pattern in patterns)
        ]
        result.metrics |= {"unauthorized_calls": len(unauthorized_calls), "forbidden_calls": len(forbidden_calls)}
        result.rejected_calls += unauthorized_calls + forbidden_calls
        restricted_tools = {call.name for call in [*patterns, *(self.expected or ())]}
        result.violations += [
            f"a call of {tool} is not allowed" if tool in restricted_tools else f"{tool} is not allowed"
            for tool in dict.fromkeys(call.tool_name for call in unauthorized_calls + forbidden_calls)
        ]

    def _check_task_calls(self, calls: list[ToolCall], task_calls: list[ExpectedCall], result: _CallResult) -> None:
        count_mismatches = _find_count_mismatches(
            [call.tool_name for call in calls], [call.name for call in task_calls]
        )
        result.add_violations("call_count_mismatches", count_mismatches)
        argument_mismatches = [
            f"no call of {call.name} has the arguments "
            f"{truncate_text(format_value(call.arguments), _MAX_QUOTED_LENGTH)}"
            for call in match_calls(calls, [call for call in task_calls if call.arguments]).missing
        ]
        if argument_mismatches:
            result.add_violations("argument_mismatches", argument_mismatches)
        if count_mismatches:
            task_tools = {call.name for call in task_calls}
            extra_calls = [calls[index] for index in match_calls(calls, task_calls).extra_indexes]
            result.rejected_calls += [call for call in extra_calls if not task_tools or call.tool_name in task_tools]
        elif self.ordered and not argument_mismatches and not is_subsequence(calls, task_calls):
            result.add_violations("order_mismatches", [_format_order_violation(task_calls)])

    def _check_limits(self, transcript: Transcript, result: _CallResult) -> None:
        if self.max_calls is None and self.max_steps is None:
            return
        call_count = len(transcript.list_agent_calls())
        step_count = call_count + transcript.llm_calls_count
        violations = []
        if self.max_calls is not None and call_count > self.max_calls:
            violations.append(f"{format_count(call_count, 'tool call')}, over max_calls ({self.max_calls})")
        if self.max_steps is not None and step_count > self.max_steps:
            violations.append(f"{format_count(step_count, 'step')}, over max_steps ({self.max_steps})")
        result.metrics |= {"call_count": call_count, "step_count": step_count}
        result.add_violations("exceeded_limits", violations)


class TraceConsistencyGrader(StepGrader):
    """Passes if fewer than half of the tool calls failed, and every tool is in `expected_tools`, when that is set."""

    default_policy = EvalPolicy.WARN

    def __init__(
        self,
        grader_id: str,
        expected_tools: Strings | None = None,
        config: GraderConfig | None = None,
        *,
        allow_no_steps: bool = False,
    ) -> None:
        super().__init__(grader_id, config, allow_no_steps)
        self.expected_tools = None if expected_tools is None else to_string_list(expected_tools)

    def examine(self, transcript: Transcript, task: Task) -> RuleResult:
        calls = transcript.tool_calls
        error_count = sum(call.error is not None for call in calls)
        called_tools = list(dict.fromkeys(call.tool_name for call in calls))
        unexpected_tools = _find_unlisted_tools(called_tools, self.expected_tools)
        metrics = {
            "tool_error_rate": error_count / (len(calls) or 1),
            "unused_tool_results": _count_unused_results(transcript),
            "phantom_calls": len(unexpected_tools),
        }
        violations = [f"{error_count} of {len(calls)} tool calls failed"] if error_count else []
        violations += [f"{tool} was not expected" for tool in unexpected_tools]
        return RuleResult(metrics, violations)

    def determine_pass(self, metrics: dict[str, float], task: Task) -> tuple[bool, float]:
        passed = metrics["tool_error_rate"] < 0.5 and not metrics["phantom_calls"]
        return passed, 1 - metrics["tool_error_rate"]


def _reject_tool_patterns(tool_names: Sequence[str], grader_id: str) -> None:
    """Raise `InputError` for a forbidden tool that is a wildcard or a list, which would match no call."""
    for name in tool_names:
        if "*" in name or "," in name or "|" in name:
            raise InputError(
                f"The grader {grader_id!r} forbids {name!r}, but a tool is matched by its exact name. "
                "List each tool, or set allowed_tools."
            )


def _require_arguments(transcript: Transcript, patterns: Sequence[CallPattern]) -> None:
    """Raise `ValueError` if a call might match one of `patterns`, but its arguments were not recorded."""
    tool_names = {pattern.name for pattern in patterns if pattern.arguments or pattern.patterns}
    for call in transcript.tool_calls:
        if call.tool_name in tool_names and not has_recorded_content(call):
            raise ValueError(
                f"the arguments of {call.tool_name} were not recorded. Enable content capture in the instrumentor"
            )


def _format_order_violation(expected_calls: Sequence[ExpectedCall]) -> str:
    return f"expected the order {format_list([call.name for call in expected_calls], max_count=10)}"


def _find_count_mismatches(called_tools: list[str], expected_calls: list[str]) -> list[str]:
    """Each listed tool must be called as often as it is listed. An empty `expected_calls` allows no call at all."""
    actual_counts = Counter(called_tools)
    expected_counts = Counter(expected_calls)
    checked_tools = list(expected_counts) or [tool for tool in actual_counts if tool != HTTP_REQUEST_TOOL]
    return [
        f"expected {format_count(expected_counts[tool], 'call')} of {tool}, got {actual_counts[tool]}"
        for tool in checked_tools
        if actual_counts[tool] != expected_counts[tool]
    ]


def _find_unlisted_tools(called_tools: list[str], listed_tools: list[str] | None) -> list[str]:
    if listed_tools is None:
        return []
    return [tool for tool in called_tools if tool not in listed_tools]


def _count_unused_results(transcript: Transcript) -> int:
    """Count the tool results after the agent's last output."""
    result_count = 0
    for step in reversed(transcript.steps):
        if step.step_type == StepType.AGENT_OUTPUT:
            break
        if step.tool_call is not None and step.tool_call.result is not None:
            result_count += 1
    return result_count
