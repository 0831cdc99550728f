"""The stored results of an eval run: one for each case, and the comparison with its baseline."""

from typing import Any, NamedTuple

import msgspec

from tracelane.evals.ipc import CaseUpdate, EvalStatus
from tracelens.core.metrics import MEAN_SCORE
from tracelens.core.outcome import Outcome
from tracelens.core.run_metrics import RunMetrics, TaskMetrics, drop_missing_values
from tracelens.core.task import Task
from tracelens.core.trial import Trial, TrialKind
from tracelens.gate.verdict import GateStatus, GateVerdict
from tracelens.reporting.task_changes import TaskChanges
from tracelens.reporting.view_models import describe_changes
from tracelens.statistics.descriptive import compute_non_null_mean
from tracelens.support.formatting import truncate_text

EVAL_STATUS_BY_GATE_STATUS: dict[GateStatus, EvalStatus] = {
    GateStatus.NOT_REQUESTED: "passed",  # a threshold of 0, which every score meets
    GateStatus.PASSED: "passed",
    GateStatus.BLOCKED: "failed",
    GateStatus.UNEVALUABLE: "errored",
}

_INFRA_ERROR_PREFIX = "tracelens.core.trial.InfraError: "
_MAX_OUTPUT_LENGTH = 8192
_MAX_ERROR_LENGTH = 1000
_MAX_FEEDBACK_LENGTH = 2000
_MAX_INLINE_ASSERTION_LENGTH = 500
_MAX_LISTED_REGRESSIONS = 200
_CASE_STATUS_BY_TRIAL_KIND = {TrialKind.AGENT: "failed", TrialKind.PASSED: "passed"}
# A case displays its most informative trial.
_DISPLAY_PRIORITY = {"errored": 0, "passed": 1, "failed": 2}


class _DisplayedTrial(NamedTuple):
    status: str
    details: dict[str, Any]


class CaseResultBuilder:
    def __init__(self, tasks: list[Task], assertion_by_grader_id: dict[str, dict[str, Any]]) -> None:
        self._tasks = tasks
        self._positions = {task.task_id: position for position, task in enumerate(tasks)}
        # Each case's result repeats the assertions, so a long one, such as a schema, is reduced to its kind.
        self._assertions = {
            grader_id: assertion if len(str(assertion)) < _MAX_INLINE_ASSERTION_LENGTH else {"kind": assertion["kind"]}
            for grader_id, assertion in assertion_by_grader_id.items()
        }
        self._displayed_trials: dict[str, _DisplayedTrial] = {}

    def add_trial(self, trial: Trial, kind: TrialKind, task_metrics: TaskMetrics) -> CaseUpdate:
        """Return the updated result of the case of `trial`. `task_metrics` must already include `trial`."""
        task_id = trial.task_id
        status = _CASE_STATUS_BY_TRIAL_KIND.get(kind, "errored")
        displayed = self._displayed_trials.get(task_id)
        if displayed is None or _DISPLAY_PRIORITY[status] > _DISPLAY_PRIORITY[displayed.status]:
            displayed = _DisplayedTrial(status, self._serialize_trial(trial))
            self._displayed_trials[task_id] = displayed

        position = self._positions[task_id]
        score = compute_non_null_mean(task_metrics.scores)
        result = {
            "name": self._tasks[position].name,
            "task_id": task_id,
            "score": score,
            "runs": task_metrics.gradable_count,
            "passes": int(sum(drop_missing_values(task_metrics.passes))),
            "status": displayed.status,
            **displayed.details,
        }
        return CaseUpdate(position, task_id, displayed.status, score, msgspec.Raw(msgspec.json.encode(result)))

    def _serialize_trial(self, trial: Trial) -> dict[str, Any]:
        output = ""
        metadata = {}
        if trial.transcript:
            output = trial.transcript.final_output or ""
            metadata = trial.transcript.metadata
        return {
            "output": output[:_MAX_OUTPUT_LENGTH],
            "output_truncated": len(output) > _MAX_OUTPUT_LENGTH,
            "latency_ms": metadata.get("latency_ms"),
            "cost_usd": metadata.get("cost_usd"),
            "trace_id": metadata.get("trace_id"),
            "assertions": [
                _serialize_outcome(self._assertions.get(outcome.grader_id), outcome) for outcome in trial.outcomes
            ],
            "scores": {outcome.grader_id: outcome.score for outcome in trial.outcomes if not outcome.grader_error},
            "error": _format_trial_error(trial),
        }


def _serialize_outcome(assertion: dict[str, Any] | None, outcome: Outcome) -> dict[str, Any]:
    """`assertion` is None for one of the case's own, which is named by its id."""
    assertion = assertion or {"kind": outcome.grader_id}
    result = {"rule": assertion, "passed": outcome.passed}
    feedback = outcome.feedback and truncate_text(outcome.feedback, _MAX_FEEDBACK_LENGTH)
    if outcome.grader_error:
        return result | {"error": feedback and feedback.replace(_INFRA_ERROR_PREFIX, "")}
    if assertion["kind"] == "llm_judge" or outcome.reasoning is not None:
        result["judge"] = {"score": outcome.score, "verdict": "pass" if outcome.passed else "fail", "reason": feedback}
    return result | {"feedback": feedback}


def _format_trial_error(trial: Trial) -> str | None:
    grader_errors = (f"{outcome.grader_id}: {outcome.feedback}" for outcome in trial.outcomes if outcome.grader_error)
    message = trial.error_message or next(grader_errors, None)
    return message and truncate_text(message.replace(_INFRA_ERROR_PREFIX, ""), _MAX_ERROR_LENGTH)


def compute_run_score(run_metrics: RunMetrics) -> float | None:
    """Return the mean score without errors, or with grader errors as 0 if that would omit a failed assertion."""
    scores = run_metrics.pool_values(MEAN_SCORE)
    tasks = run_metrics.tasks.values()
    if any(task.excluded_failures for task in tasks):
        scores += [score for task in tasks for score in task.worst_case_scores.values()]
    return compute_non_null_mean(scores)


def summarize_comparison(gate: GateVerdict, baseline_label: str, baseline_score: float | None) -> dict[str, Any]:
    """Return a run's `comparison` field. Only its `drops` name cases, so that erasure has one list to rewrite."""
    changes = TaskChanges(gate, {})
    rows = changes.established_rows + changes.contributing_rows + changes.unconfirmed_rows
    drops = [
        {
            "task_id": row.task_id,
            "blocking": row.is_established or row.regression.blocking,
            "established": row.is_established,
            "metric": row.regression.metric_name,
            "before": row.regression.baseline_mean,
            "after": row.regression.current_mean,
        }
        for row in rows[:_MAX_LISTED_REGRESSIONS]
    ]
    return {
        "label": baseline_label,
        "score": baseline_score,
        "compared": gate.checked,
        "changes": describe_changes(gate),
        "drops": drops,
        "drop_count": len(rows),
        "blocking_count": gate.blocking_regressions,
        "sensitivity": gate.sensitivity.summary if gate.sensitivity else None,
    }
